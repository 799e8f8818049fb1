"""The vocabulary in a GGUF file's metadata, checked."""

from collections.abc import Mapping
from typing import Any

from spanwise.prompts.tokenizers.sentencepiece_model import CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED
from spanwise.utils import checks

PREFIX = "tokenizer.ggml."
ADDED = (UNKNOWN, CONTROL, USER_DEFINED)
"""The kinds of token that are matched whole in a text."""
END_TOKENS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|EOT|>"),
    *("<eos>", "<end_of_turn>", "<end_of_utterance>", "<｜end▁of▁sentence｜>", "<|observation|>"),
}
"""The tokens that end a reply. A file declares at most three, and usually one, so the rest are known by their text."""


class Vocabulary:
    """Reads the keys that start with `tokenizer.ggml.`, by the rest of their names."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.tokens: list[str] = self.items("tokens", str, [])
        self.kinds: list[int] = self._for_each_token("token_type", int, NORMAL)
        self.size = len(self.tokens)
        """The number of tokens, without the padding at the end, which has no text."""
        while self.size and self.kinds[self.size - 1] == UNUSED:
            self.size -= 1
        self.added = [id for id, kind in enumerate(self.kinds) if kind in ADDED]

    def get(self, name: str, default: Any = None) -> Any:
        return self._metadata.get(PREFIX + name, default)

    def items(self, name: str, kind: type | tuple[type, ...], default: list[Any] | None = None) -> list[Any]:
        """The array under `name`. Its items are all of one type, so only the first is checked."""
        if not isinstance(values := self.get(name, default), list) or (values and not isinstance(values[0], kind)):
            raise checks.invalid(PREFIX + name, f"a list of {'strings' if kind is str else 'numbers'}", values)
        return values

    def scores(self) -> list[float]:
        return self._for_each_token("scores", (int, float), 0.0)

    def id_of(self, role: str, default: int | None = None) -> int | None:
        """The id of a token such as "eos". Some writers mark an absent one with -1, signed or not."""
        if (id := self.get(name := f"{role}_token_id")) in (None, -1, 2**32 - 1):
            return default if default is not None and default < self.size else None
        return checks.integer(PREFIX + name, id, 0, len(self.tokens) - 1 if self.tokens else 2**31)

    def end_ids(self) -> list[int]:
        declared = {id for role in ("eos", "eot", "eom") if (id := self.id_of(role)) is not None}
        declared |= set(self.items("eos_token_ids", int, []))  # Ollama's
        known = {id for id in self.added if self.tokens[id] in END_TOKENS}
        # In Gemma's vocabulary, this one is an HTML tag.
        known |= {id for id in self.added if self.tokens[id] == "</s>" and self.kinds[id] == CONTROL}
        return sorted(declared | known)

    def _for_each_token(self, name: str, kind: type | tuple[type, ...], default: float) -> list[Any]:
        if len(values := self.items(name, kind, [default] * len(self.tokens))) != len(self.tokens):
            raise checks.invalid(PREFIX + name, f"a list of {len(self.tokens)}, one for each token", values)
        return values
