"""Builds a Transformers model whose matrices are Spanwise's, so that they stay as stored and take adapters."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from spanwise.core.errors import unsupported
from spanwise.layers.linear import Embedding, Linear, OutputLayer, Projection
from spanwise.layers.weights import Weights
from spanwise.models.fallback.architecture import Architecture, UnfitError
from spanwise.models.renaming import transposed

ROUTERS = {"gate", "router"}
"""Modules that stay PyTorch's: they are small, and their owners read their weights."""
KEPT_IDS = 32
"""The ids that the model's own embedding module can still look up."""


class Product(nn.Module):
    """Takes the place of an `nn.Linear`. Its `weight` is NaN, so a model that bypasses it fails its trial."""

    def __init__(self, layer: Linear, outputs: int, inputs: int) -> None:
        super().__init__()
        self._layer, self.out_features, self.in_features = layer, outputs, inputs
        self.weight = _placeholder(outputs, inputs)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).float().contiguous()
        return (self._layer(rows) if len(rows) else rows).view(*x.shape[:-1], self.out_features)


class Modules:
    """What it cannot replace (norms, routers and stacked experts) is loaded by Transformers, in float32."""

    def __init__(self, architecture: Architecture, weights: Weights) -> None:
        with torch.device("meta"):
            outline = architecture.kind._from_config(architecture.config, attn_implementation="eager")
        self._weights, self._prefix = weights, f"{outline.base_model_prefix}."
        self._tied: dict[str, str] = outline.all_tied_weights_keys
        own = {name: tensor for name, tensor in outline.state_dict(keep_vars=True).items() if name not in self._tied}
        # Transformers may save tensors under older names, or cut differently from how its modules hold them.
        layouts = revert_weight_conversion(outline, dict(own)), own
        layout = min(layouts, key=lambda layout: sum(not weights.has(self._stored(name)) for name in layout))
        self._saved_as = {tensor: name for name, tensor in layout.items()}

        table = outline.get_input_embeddings()
        if not isinstance(table, nn.Embedding) or table.weight not in self._saved_as:
            raise UnfitError("its tokens are not looked up in one table")
        matrices = {name: module for name, module in outline.named_modules() if self._replaceable(name, module)}
        packed = {table.weight, *(module.weight for module in matrices.values())}
        buffers = dict(outline.named_buffers())
        tensors = {
            name: _placeholder(*tensor.shape) if tensor in packed else self._floats(name, tensor)
            for name, tensor in layout.items()
            if name not in buffers or weights.has(self._stored(name))
        }
        self.model: Any = architecture.kind.from_pretrained(
            None,
            config=architecture.config,
            state_dict=tensors,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            use_kernels=False,
        )
        self.embedding = self._embedding(table)
        self.products: dict[str, Product] = {}
        """By the name of the checkpoint's matrix."""
        for name, module in matrices.items():
            self.model.set_submodule(name, self._product(name, module, outline.get_output_embeddings()))
        self.output_layer = self.model.get_output_embeddings()
        self.model.requires_grad_(False).to(weights.kernels.device)

    def _replaceable(self, name: str, module: Any) -> bool:
        if type(module) not in (nn.Linear, Conv1D) or ROUTERS & set(name.split(".")):
            return False
        return module.weight in self._saved_as or f"{name}.weight" in self._tied

    def _stored(self, name: str) -> str:
        """A model's body is saved with or without the name that it has under a head."""
        options = name, name.removeprefix(self._prefix), self._prefix + name
        return next(filter(self._weights.has, options), name)

    def _module_name(self, weight: Tensor) -> str:
        return self._stored(self._saved_as[weight]).removesuffix(".weight")

    def _floats(self, name: str, like: Tensor) -> Tensor:
        if self._weights.bits and ".experts." in name:
            raise unsupported("quantization", "the Transformers fallback keeps experts in float32, so leave it out")
        return self._weights.get(self._stored(name), *like.shape).read().to(torch.float32, copy=True)

    def _embedding(self, table: nn.Embedding) -> Embedding:
        name, (count, width), module = (
            self._module_name(table.weight),
            table.weight.shape,
            self.model.get_input_embeddings(),
        )
        module.padding_idx, module.weight = None, nn.Parameter(torch.ones(1, width))
        scale = module(torch.zeros(1, 1, dtype=torch.int64)).flatten()[0].item()
        is_tied = any(self.model.get_submodule(key.rpartition(".")[0]) is module for key in self._tied.values())
        embedding = Embedding(self._weights, name, count, width, is_tied, scale)
        rows = self._weights.kernels.lookup(embedding.matrix, list(range(min(count, KEPT_IDS))))
        module.weight = nn.Parameter(rows)
        return embedding

    def _product(self, name: str, module: Any, head: Any) -> nn.Module:
        weights, (outputs, inputs), has_bias = self._weights, module.weight.shape, module.bias is not None
        if isinstance(module, Conv1D):
            weights, outputs, inputs = transposed(weights), inputs, outputs
        if f"{name}.weight" in self._tied:
            if module is not head or has_bias:
                raise UnfitError(f"{name} shares its weights with another layer")
            return Product(self.embedding, outputs, inputs)
        stored = self._module_name(module.weight)
        if module is head:
            return Product(OutputLayer(weights, stored, outputs, inputs, has_bias), outputs, inputs)
        product = Product(Projection(weights, inputs, {stored: outputs}, has_bias), outputs, inputs)
        self.products[f"{stored}.weight"] = product
        return product


def _placeholder(*shape: int) -> Tensor:
    """It takes no memory."""
    return torch.tensor(math.nan, dtype=torch.float32).expand(shape)
