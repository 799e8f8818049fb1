"""The conversation of `spanwise chat`, and the printing of its replies."""

import contextlib
import sys
import time
from dataclasses import dataclass
from typing import Any

from spanwise.engine.engine import Engine
from spanwise.prompts.chat.conversation import Conversation
from spanwise.sampling_params import SamplingParams

# The C0 and C1 controls, with which text can command a terminal.
ESCAPED = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def harmless(text: str) -> str:
    """Text with its control characters spelt out, other than newlines and tabs."""
    return text.translate(ESCAPED)


@dataclass
class Reply:
    text: str = ""
    tokens: int = 0
    tokens_per_second: float | None = None
    """The rate after the first token, so that reading the prompt does not count."""
    finish_reason: str | None = None
    """None if it was interrupted."""


class ChatSession:
    """One conversation. A turn joins `messages` once its answer has begun, so a refused one changes nothing."""

    def __init__(self, engine: Engine, params: SamplingParams, system: str | None, first_images: list[bytes]) -> None:
        self._engine, self.params, self.first_images = engine, params, first_images
        self._system = [{"role": "system", "content": system}] if system else []
        self.messages: list[dict[str, Any]] = []
        self.attached: list[bytes] = []
        """The images that go with the next message."""

    @property
    def max_model_len(self) -> int:
        return self._engine.input_processor.parser.max_model_len

    def clear(self) -> None:
        self.messages = []

    def check_image(self, image: bytes) -> None:
        """Raises if the model cannot read this image, which would otherwise spoil every message that it went with."""
        self._engine.input_processor.request("chat", Conversation([_user_message("?", [image])]), self.params)

    def ask(self, text: str, stoppable: bool = False) -> Reply:
        """Streams the reply to standard output. If it is `stoppable`, Ctrl-C ends it, and what has come is kept."""
        asked = [*self.messages, _user_message(text, ([] if self.messages else self.first_images) + self.attached)]
        request = self._engine.input_processor.request("chat", Conversation(self._system + asked), self.params)
        reply, first = Reply(), None
        interrupts = contextlib.suppress(KeyboardInterrupt) if stoppable else contextlib.nullcontext()
        with interrupts, contextlib.closing(self._engine.run([request])) as results:
            for result in results:
                output, now = result.outputs[0], time.perf_counter()
                reply.text += output.text
                reply.tokens += len(output.token_ids)
                reply.finish_reason = output.finish_reason
                if first is None:
                    first = now, reply.tokens
                elif now > first[0]:
                    reply.tokens_per_second = (reply.tokens - first[1]) / (now - first[0])
                print(harmless(output.text) if sys.stdout.isatty() else output.text, end="", flush=True)
        if reply.tokens or reply.finish_reason:
            self.messages, self.attached = [*asked, {"role": "assistant", "content": reply.text}], []
        print(flush=True)
        return reply


def _user_message(text: str, images: list[bytes]) -> dict[str, Any]:
    return {"role": "user", "content": [*({"type": "image", "image": image} for image in images), text]}
