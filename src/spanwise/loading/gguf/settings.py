"""A GGUF file's settings for its architecture, and which of them were never read."""

import functools
from typing import Any, NamedTuple

from spanwise.core.errors import InvalidInputError
from spanwise.loading.gguf.container import GgufFile
from spanwise.prompts.tokenizers.gguf_vocabulary import Vocabulary
from spanwise.utils import checks
from spanwise.utils.narrow_floats import to_float32

INFORMATIVE = {
    *("vocab_size", "tensor_data_layout", "rope.scaling.finetuned", "rope.scaling.original_context_length"),
    *("expert_feed_forward_length", "expert_shared_feed_forward_length"),  # experts would show as tensors
}
"""Settings that may be left unread, as they change no result."""
NEUTRAL = dict.fromkeys(
    (
        *("rope.scaling.factor", "rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor", "expert_weights_scale"),
        *("expert_gating_func", "expert_group_count", "expert_group_used_count"),
    ),
    1,
)
"""The value at which a setting changes nothing, if that is not zero."""


class Heads(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int

    @property
    def rows(self) -> list[int]:
        """The rows of the query, key and value projections."""
        return [count * self.head_dim for count in (self.num_heads, self.num_kv_heads, self.num_kv_heads)]


class Settings:
    """Reads a file's metadata, and notes which keys were read.

    Names leave out the architecture that starts each key: "block_count" stands for "llama.block_count".
    """

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.architecture, self._file, self._prefix = architecture, file, f"{architecture}."
        self._read: set[str] = set()
        self._ignored: tuple[str, ...] = ("vision.", "audio.")  # Ollama's files hold their towers, which are not read
        self._mtp_layers = 0
        self.read_tensors: set[str] = set()
        """The tensors that have been read, whether as settings or as weights."""
        self._widest = max((size for tensor in file.tensors.values() for size in tensor.shape), default=1)

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return self._file.metadata.get(self._prefix + name, default)

    def size(self, name: str, default: int | None = None, most: float | None = None) -> int:
        """A count or a width that all layers share. By default, it may be no larger than a side of some tensor."""
        if isinstance(value := self.get(name, default), list) and len(set(value)) == 1:
            value = value[0]
        return checks.integer(self._prefix + name, value, 1, most or self._widest)

    def number(self, name: str, default: float | None = None) -> float:
        return checks.number(self._prefix + name, self.get(name, default), 0, 1e30)

    def choice(self, name: str, default: Any, options: Any) -> Any:
        return checks.choice(self._prefix + name, self.get(name, default), options)

    def per_layer(self, name: str, default: Any = None) -> list[Any]:
        """A setting's value for each layer, whether the file has one for all or a list."""
        blocks = self.layers + self._mtp_layers
        if len(values := value if isinstance(value := self.get(name, default), list) else [value] * blocks) != blocks:
            raise checks.invalid(self._prefix + name, f"one value, or a list of {blocks}", value)
        return values[: self.layers]

    def ignore(self, *starts: str) -> None:
        """Keeps the settings with these prefixes, which change nothing, out of `unread`."""
        self._ignored += starts

    def leave_out_mtp(self) -> list[str]:
        """Stops counting the multi-token prediction (MTP) blocks as layers, and gives the prefixes of their tensors."""
        name, blocks = "nextn_predict_layers", self.layers
        self._mtp_layers = checks.integer(self._prefix + name, self.get(name, 0), 0, blocks - 1)
        return [f"blk.{index}." for index in range(self.layers, blocks)]

    @property
    def layers(self) -> int:
        return self.size("block_count", most=len(self._file.tensors)) - self._mtp_layers

    @property
    def experts(self) -> int:
        """The number of experts in each stack, or 0 unless the architecture's reader has read `expert_count`."""
        return self.size("expert_count") if "expert_count" in self._read and self.get("expert_count") else 0

    @functools.cached_property
    def heads(self) -> Heads:
        """The attention heads, which must be the same in every layer that has any."""
        num_heads = self.size("attention.head_count")
        counts = set(self.per_layer("attention.head_count_kv", num_heads)) - {0}
        num_kv_heads = checks.integer("head_count_kv", counts.pop() if len(counts) == 1 else list(counts), 1, num_heads)
        if num_heads % num_kv_heads:
            raise checks.invalid("head_count_kv", f"a divisor of head_count ({num_heads})", num_kv_heads)
        dim = self.size("attention.key_length", self.size("embedding_length") // num_heads)
        self.choice("attention.value_length", dim, [dim])
        return Heads(num_heads, num_kv_heads, dim)

    def has(self, *tensors: str) -> bool:
        """Whether the file has any of these tensors."""
        return any(name in self._file.tensors for name in tensors)

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self._file.metadata)

    def shape(self, tensor: str) -> tuple[int, ...]:
        if (stored := self._file.tensors.get(tensor)) is None:
            raise InvalidInputError(f"the tensor {tensor} is missing: use a file that has the model's weights.")
        return stored.shape

    def rows(self, tensor: str) -> int:
        """A matrix's number of rows. One of a single row may be stored as a vector."""
        return (1, *self.shape(tensor))[-2]

    def vector(self, tensor: str) -> list[float]:
        """The values of a short tensor that stands for a setting, such as RoPE's factors."""
        stored = self._file.tensors.get(tensor)
        if stored is None or len(stored.shape) != 1 or stored.shape[0] > 4096 or isinstance(stored.type, tuple):
            raise InvalidInputError(f"the tensor {tensor} must be a short vector of floats: convert the model again.")
        self.read_tensors.add(tensor)
        values: list[float] = to_float32(stored.lazy(stored.shape).read()).tolist()
        return values

    def unread(self) -> list[str]:
        """The keys that may change results, and that nothing has read."""
        return [
            key
            for key, value in self._file.metadata.items()
            if key.startswith((self._prefix, "prism."))
            and (name := key.removeprefix(self._prefix)) not in self._read | INFORMATIVE
            and not name.startswith(self._ignored)
            and value
            and value != NEUTRAL.get(name)
        ]
