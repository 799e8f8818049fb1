"""What GGUF calls a family's tensors, and how its converter changed them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.loading.gguf.settings import Heads
from spanwise.loading.gguf.tensors import Shape, Tensors

Config = dict[str, Any]
Restore = Callable[[Tensors, Shape], LazyTensor]
"""Makes a tensor as Transformers has it, in the shape that is asked for, from its layer's tensors in the file."""
Names = Mapping[str, str | Restore]
"""From a module's name in Transformers to its name in the file, or from a tensor's to its own or to a `Restore`.

Within a layer, the names leave out the layer's prefix, and an expert's leave out its number.
"""


class Layout(NamedTuple):
    outer: Names
    """The modules outside the layers."""
    layers: str
    """What comes before a layer's number in Transformers."""
    inner: Names
    """The modules within a layer."""
    stored_layers: str = "blk"
    """What comes before it in the file."""
    pairs_adjacent: bool = False
    """Whether the rows of queries and keys were reordered, so that those which rotate together are neighbours."""
    grouped_qkv: bool = False
    """Whether the family's fused matrix has each KV head's queries, key and value together."""
    norm_offset: float = 0
    """What was added to the weights of each module whose name in the file ends in `norm`."""
    transposed: bool = False
    """Whether the family has its layers' matrices as `[inputs, outputs]`."""
    heads: Sequence[Heads] | None = None
    """Each layer's heads, if they are not `Settings.heads`. They say where a fused `attn_qkv` is cut."""
    unused: tuple[str, ...] = ()
    """The prefixes, in the file, of the tensors that are left unread on purpose."""
    dense: Mapping[str, tuple[int, int]] = {}
    """The modules in `outer` that sentence-transformers applies after pooling, with their inputs and outputs."""
