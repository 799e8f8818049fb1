"""Builds a Transformers model whose matrices are Spanwise's, so that they stay as stored and take adapters."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from spanwise.core.errors import InvalidInputError, unsupported
from spanwise.layers.linear import Embedding, Linear, LMHead, Projection
from spanwise.layers.weights import Weights
from spanwise.models import tying
from spanwise.models.expert_stacks import stacked_matrices
from spanwise.models.fallback.architecture import Architecture, UnfitError
from spanwise.models.renaming import transposed
from spanwise.utils import machine

ROUTERS = {"gate", "router"}
"""Modules that stay PyTorch's: they are small, and their owners read their weights."""


class KernelLinear(nn.Module):
    """Takes the place of an `nn.Linear`. Its `weight` is NaN, so a model that bypasses it fails its trial."""

    def __init__(self, layer: Linear, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.layer, self.weight, self._bias = layer, weight, bias
        self.out_features, self.in_features = weight.shape

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).float().contiguous()
        kernels = self.layer.kernels
        x = (kernels.as_tensor(self.layer(kernels.upload(rows))) if len(rows) else rows).view(
            *x.shape[:-1], self.out_features
        )
        return x if self._bias is None else x + self._bias


class KeptParameter:
    """A parameter that stays PyTorch's, and takes new values of the tensors that it was joined from."""

    def __init__(self, weights: Weights, names: list[str], parameter: Tensor) -> None:
        self._weights, self._names, self._parameter = weights, names, parameter
        weights.registry.follow(names, self.refresh)

    def refresh(self) -> bool:
        for name, part in zip(self._names, self._parameter.data.view(len(self._names), -1), strict=True):
            part.copy_(torch.from_numpy(self._weights.floats(name, *self._weights.registry.shapes[name])).flatten())
        return False


class Modules:
    """Builds `model`, a Transformers model in which each plain linear layer is a `KernelLinear`.

    What cannot be replaced (norms, routers and stacked experts) is loaded by Transformers, in float32.
    """

    def __init__(self, architecture: Architecture, weights: Weights) -> None:
        with torch.device("meta"):
            meta_model = architecture.model_class._from_config(architecture.config, attn_implementation="eager")
        self.device = weights.kernels.as_tensor(weights.kernels.upload(torch.zeros(1))).device
        self._weights, self._prefix = weights, f"{meta_model.base_model_prefix}."
        self._tied: dict[str, str] = dict(meta_model.all_tied_weights_keys)
        self._follow_stored_ties(meta_model)
        weights = self._weights
        own = {name: tensor for name, tensor in meta_model.state_dict(keep_vars=True).items() if name not in self._tied}
        # Transformers may save tensors under older names, or cut differently from how its modules hold them.
        layouts = revert_weight_conversion(meta_model, dict(own)), own
        layout = min(layouts, key=lambda layout: sum(not weights.has(self._stored(name)) for name in layout))
        self._saved_as = {tensor: name for name, tensor in layout.items()}

        table, head = meta_model.get_input_embeddings(), meta_model.get_output_embeddings()
        if not isinstance(table, nn.Embedding) or table.weight not in self._saved_as:
            raise UnfitError("its tokens are not looked up in one table")
        matrices = self._replaceable(meta_model)
        own_head = self._saved_as.get(head.weight) if isinstance(head, nn.Linear) else None
        self.lacks_head = own_head is not None and tying.lacks_head(
            weights, self._stored(self._saved_as[table.weight]), self._stored(own_head)
        )
        packed = {table.weight, *(module.weight for module in matrices.values())}
        buffers = dict(meta_model.named_buffers())
        self._check_room([tensor for tensor in layout.values() if tensor not in packed])
        tensors = {
            name: _placeholder(*tensor.shape)
            if tensor in packed
            else torch.from_numpy(weights.floats(self._stored(name), *tensor.shape))
            for name, tensor in layout.items()
            if name not in buffers or weights.has(self._stored(name))
        }
        self.model: Any = architecture.model_class.from_pretrained(
            None,
            config=architecture.config,
            state_dict=tensors,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            use_kernels=False,
        )
        saved = {name: self._stored(self._saved_as[tensor]) for name, tensor in own.items() if tensor in self._saved_as}
        weights.registry.saved_as |= saved | {
            name: saved[table] for name, table in self._tied.items() if table in saved
        }
        self.kept = [
            KeptParameter(weights, names, parameter)
            for name, parameter in self.model.named_parameters()
            if own.get(name) not in packed and (names := [saved[name]] if name in saved else self._stacked(name))
        ]
        is_tied = any(module is head and f"{name}.weight" in self._tied for name, module in matrices.items())
        self.embedding = self._embedding(table, is_tied)
        self.lora_linears: dict[str, KernelLinear] = {}
        """The layers that an adapter may target, by the name of the checkpoint's matrix."""
        for name, module in matrices.items():
            if module is not head or not self.lacks_head:
                self.model.set_submodule(name, self._linear(name, module, module is head))
        self.model.requires_grad_(False).to(self.device)

    def _follow_stored_ties(self, meta_model: Any) -> None:
        """Finds a tied matrix under either of its names, and unties two that are stored with different values."""
        for head, table in list(self._tied.items()):
            shape, names = tuple(meta_model.get_parameter(table).shape), (self._stored(table), self._stored(head))
            if tying.stays_tied(self._weights, names[0], shape, names[1]):
                self._weights = tying.with_table(self._weights, *names)
            else:
                del self._tied[head]
                meta_model.config.tie_word_embeddings = False
                module = meta_model.get_submodule(head.rpartition(".")[0])
                module.weight = nn.Parameter(torch.empty(shape, device="meta"))

    def _replaceable(self, meta_model: Any) -> dict[str, Any]:
        """The linear modules that can run on the kernels, by name."""
        matrices = {}
        for name, module in meta_model.named_modules():
            if not module.state_dict() and self._weights.has(self._stored(f"{name}.scales")):
                raise unsupported(
                    f"AWQ's scaled activation, {name},", 'use the 16-bit checkpoint with quantization="int4"'
                )
            is_matrix = isinstance(module, nn.Linear | Conv1D) and not ROUTERS & set(name.split("."))
            if (
                is_matrix
                and _only_multiplies(module)
                and (module.weight in self._saved_as or f"{name}.weight" in self._tied)
            ):
                matrices[name] = module
            elif self._weights.bits and (is_matrix or any(own.dim() > 2 for own in module.parameters(recurse=False))):
                raise unsupported("quantization", f"the Transformers fallback keeps {name} in float32, so leave it out")
        return matrices

    def _check_room(self, kept: list[Tensor]) -> None:
        """Checks that the tensors which stay PyTorch's fit. They are read before the loader checks the matrices."""
        if (needed := 4 * sum(tensor.numel() for tensor in kept)) > (available := machine.available_memory()):
            raise InvalidInputError(
                f"The Transformers fallback keeps {needed >> 20} MiB of this model in float32, such as its experts, "
                f"and {available >> 20} MiB of memory is available: use a smaller model, or a native family.",
                "model",
            )

    def _stored(self, name: str) -> str:
        """The checkpoint's name for a tensor, which may be saved with or without the base model's prefix."""
        options = name, name.removeprefix(self._prefix), self._prefix + name
        return next(filter(self._weights.has, options), name)

    def _stacked(self, name: str) -> list[str]:
        """The tensors that Transformers stacked as this parameter."""
        taken = self._weights.registry.shapes
        return stacked_matrices(
            name, lambda module: own if (own := self._stored(f"{module}.weight")) in taken else None
        )

    def _module_name(self, weight: Tensor) -> str:
        return self._stored(self._saved_as[weight]).removesuffix(".weight")

    def _embedding(self, table: nn.Embedding, is_tied: bool) -> Embedding:
        """Builds the embedding table. Transformers' module is left with a row of ones, which shows its scale."""
        module, (count, width) = self.model.get_input_embeddings(), table.weight.shape
        module.padding_idx, module.weight = None, nn.Parameter(torch.ones(1, width, dtype=torch.float32))
        scale = module(torch.zeros(1, 1, dtype=torch.int64)).flatten()[0].item()
        return Embedding(self._weights, self._module_name(table.weight), count, width, is_tied, scale)

    def _linear(self, name: str, module: Any, is_head: bool) -> KernelLinear:
        weights, (outputs, inputs), has_bias = self._weights, module.weight.shape, module.bias is not None
        if isinstance(module, Conv1D):
            weights, outputs, inputs = transposed(weights), inputs, outputs
        weight = _placeholder(outputs, inputs, device=self.device)  # some models send their rows to it
        if f"{name}.weight" in self._tied:
            if not is_head:
                raise UnfitError(f"{name} shares its weights with another layer")
            return KernelLinear(self.embedding, weight, self.model.get_submodule(name).bias)
        stored = self._module_name(module.weight)
        if is_head:
            return KernelLinear(LMHead(weights, stored, outputs, inputs, has_bias), weight)
        linear = KernelLinear(Projection(weights, inputs, {stored: outputs}, has_bias), weight)
        self.lora_linears[f"{stored}.weight"] = linear
        return linear


def _only_multiplies(module: Any) -> bool:
    """Whether a module is a plain matmul. A subclass of `nn.Linear` may be, as Falcon's is, or may do more."""
    if type(module) in (nn.Linear, Conv1D):
        return True
    x, weight = torch.linspace(-9, 7, 32).view(2, 4, 4)
    tensors = {"weight": weight} | ({} if module.bias is None else {"bias": x[0]})
    try:
        return torch.allclose(torch.func.functional_call(module, tensors, x), nn.functional.linear(x, **tensors))
    except (RuntimeError, TypeError, ValueError):  # it has other inputs or shapes
        return False


def _placeholder(*shape: int, device: torch.device | None = None) -> Tensor:
    """A tensor of NaN that takes no memory."""
    return torch.tensor(math.nan, dtype=torch.float32, device=device).expand(shape)
