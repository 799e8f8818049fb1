"""Chat with a model in the terminal."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spanwise.cli.flags import add_engine_flags, engine_options
from spanwise.cli.sampling_flags import add_sampling_flags, sampling_options
from spanwise.core.errors import InvalidInputError
from spanwise.options import EngineArgs
from spanwise.sampling_params import RequestOutputKind, SamplingParams

if TYPE_CHECKING:
    from spanwise.engine.engine import Engine

USAGE = "MODEL [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", "--system-prompt", metavar="TEXT", help="the system message")
    parser.add_argument(
        "--image", type=Path, action="append", default=[], metavar="FILE", help="show it with the first message"
    )
    parser.add_argument("-q", "--quick", metavar="TEXT", help="answer this one message and exit")
    add_sampling_flags(parser)
    add_engine_flags(parser)


def run(options: argparse.Namespace) -> None:
    sampling = sampling_options(options, max_tokens=None, output_kind=RequestOutputKind.DELTA)
    try:
        images = [{"type": "image", "image": path.read_bytes()} for path in options.image]
    except OSError as error:
        raise InvalidInputError(f"--image cannot be read: {error}.", "image") from None

    from spanwise.engine.engine import Engine

    engine = Engine(EngineArgs(**engine_options(options)))
    params = SamplingParams(**engine.input_processor.defaults | sampling)
    system: list[dict[str, Any]] = [{"role": "system", "content": options.system}] if options.system else []
    messages, interactive = system, options.quick is None and sys.stdin.isatty()
    for line in _lines(interactive) if options.quick is None else [options.quick]:
        if line == "/clear":
            messages = system
            continue
        asked = [*messages, {"role": "user", "content": [*images, line] if messages is system else line}]
        try:
            messages = [*asked, {"role": "assistant", "content": _answer(engine, asked, params, interactive)}]
        except InvalidInputError as error:
            if not interactive:
                raise
            print(f"{error} (/clear starts a new conversation.)", file=sys.stderr)


def _lines(interactive: bool) -> Iterator[str]:
    """Yields the user's non-empty lines until the input ends."""
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` line editing)
        print("Ctrl-C stops an answer, /clear starts over, Ctrl-D exits.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if interactive else "").strip():
                yield line


def _answer(engine: "Engine", messages: list[dict[str, Any]], params: SamplingParams, interactive: bool) -> str:
    """Streams the model's answer to standard output, and returns it. At a terminal, Ctrl-C cuts it short."""
    from spanwise.prompts.chat.conversation import Conversation

    request, answer = engine.input_processor.request("chat", Conversation(messages), params), ""
    stoppable = contextlib.suppress(KeyboardInterrupt) if interactive else contextlib.nullcontext()
    with stoppable, contextlib.closing(engine.run([request])) as outputs:
        for output in outputs:
            answer += output.outputs[0].text
            print(output.outputs[0].text, end="", flush=True)
    print()
    return answer
