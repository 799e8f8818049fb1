"""The keys of `speculative_config`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from spanwise.core.errors import InvalidInputError, unsupported
from spanwise.utils import checks

MAX_DRAFT_TOKENS = MAX_LOOKUP = 32
LOOKUP_KEYS = {"prompt_lookup_max", "prompt_lookup_min"}
DRAFT_KEYS = {"model", "revision", "quantization", "max_model_len"}
SELF_DEFAULTS = {"num_speculative_tokens": 15, "prompt_lookup_min": 1}
"""The method "self" stops by its confidence, and its draft checks the short matches."""


@dataclass
class SpeculativeConfig:
    """See docs/speculation.md."""

    method: str | None = None
    num_speculative_tokens: int = 5
    disable_by_batch_size: int = 8
    """With more sequences than this, a pass has no idle arithmetic left for draft tokens."""

    prompt_lookup_max: int = 5
    prompt_lookup_min: int = 2

    model: str | None = None
    revision: str | None = None
    quantization: str | None = None
    max_model_len: int | None = None
    enforce_eager: bool = False
    draft_tensor_parallel_size: int = 1

    @classmethod
    def read(cls, given: Any) -> Self:
        if not isinstance(given, Mapping):
            raise checks.invalid("speculative_config", "a dictionary", given)
        values = {key: value for key, value in given.items() if value is not None}
        known = [field.name for field in fields(cls)]
        for key in values.keys() - known:
            raise unsupported(f"speculative_config's {key}", f"use only {', '.join(known)}")
        if values.get("model") in ("ngram", "[ngram]"):
            del values["model"]
            values.setdefault("method", "ngram")
        defaults: dict[str, Any] = SELF_DEFAULTS if values.get("method") == "self" else {}
        config = cls(**defaults | values)
        config._check(set(values))
        return config

    def _check(self, given: set[str]) -> None:
        self.method = self.method or (self.model and "draft_model")
        checks.choice("speculative_config's method", self.method, ("ngram", "draft_model", "self"))
        checks.integer("num_speculative_tokens", self.num_speculative_tokens, 1, MAX_DRAFT_TOKENS)
        checks.integer("disable_by_batch_size", self.disable_by_batch_size, 1)
        checks.choice("draft_tensor_parallel_size", self.draft_tensor_parallel_size, (1,))
        checks.optional_integer("speculative_config's max_model_len", self.max_model_len, 1)
        for key in given & (LOOKUP_KEYS if self.method == "draft_model" else DRAFT_KEYS):
            raise InvalidInputError(f"{key} does not apply to the method {self.method}: leave it out.", key)
        if self.method == "draft_model" and not isinstance(self.model, str | os.PathLike):
            raise checks.invalid("speculative_config's model", "a Hub name, a folder or a GGUF file", self.model)

        longest, shortest = (checks.integer(key, getattr(self, key), 1, MAX_LOOKUP) for key in sorted(LOOKUP_KEYS))
        if shortest > longest:
            if given >= LOOKUP_KEYS:
                raise checks.refusal(
                    "prompt_lookup_min",
                    f"prompt_lookup_min ({shortest}) is above prompt_lookup_max ({longest})",
                    "lower it",
                )
            self.prompt_lookup_max = self.prompt_lookup_min = longest if "prompt_lookup_max" in given else shortest
