"""What a checkpoint says of how its texts are written, before they are pooled."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from spanwise.pooling_params import PoolingParams
from spanwise.utils import checks

ROLES = {
    "query": ("query", "search_query", "retrieval.query"),
    "document": ("document", "passage", "corpus", "search_document", "retrieval.passage"),
}
"""The names that sentence-transformers, Cohere and Jina give to each side of a search."""
SYMMETRIC_TYPES = {
    "classification": "Classification",
    "clustering": "Clustering",
    "text-matching": "STS",
    "separation": "Clustering",
}
"""Cohere's and Jina's names for texts that are compared with their like, and MTEB's, which prompts are saved under."""


@dataclass(frozen=True)
class SentenceFormat:
    # Saved by sentence-transformers.
    has_modules: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    pools_prompt: bool = True
    """Whether an embedding takes in the positions of the saved prompt."""
    message_format: str | None = None
    """Either "flat" or "structured" if texts go through the chat template, as a string or as a list of parts."""
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    add_special_tokens: bool | None = None
    truncation_side: str = "right"
    lengths: Mapping[str, int | None] = field(default_factory=dict)
    """The lengths that a query and a document are truncated to."""

    # From config.json and the engine's options, as in vLLM.
    template_is_given: bool = False
    separates_pairs: bool = True
    """Whether a pair with no template takes the tokenizer's separators. Otherwise its texts are simply joined."""
    expects_template: bool = False

    @property
    def input_types(self) -> list[str]:
        return list(dict.fromkeys([*self.prompts, *ROLES["query"], *ROLES["document"], *SYMMETRIC_TYPES]))

    def prompt_for(self, params: PoolingParams) -> str:
        """The text of the saved prompt that a request picks. It is empty if there is none."""
        if params.input_type is not None:
            kind = checks.choice("input_type", params.input_type, self.input_types)
            names = (kind, SYMMETRIC_TYPES.get(kind, kind), *ROLES.get(role_of(kind) or "", ()))
            return next(filter(None, map(self.prompts.get, names)), "")
        name = self.default_prompt_name if params.prompt_name is None else params.prompt_name
        return self.prompts[checks.choice("prompt_name", name, [*self.prompts, ""])] if name else ""


def role_of(input_type: str | None) -> str | None:
    """Whether an input type means "query" or "document", or None for neither."""
    return next((role for role, names in ROLES.items() if input_type in names), None)
