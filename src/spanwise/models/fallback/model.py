"""A decoder whose arithmetic is Transformers', on Spanwise's cache and matrix kernels."""

import math
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from spanwise.cache.specs import PAGE, KeysAndValues, Window
from spanwise.config import ModelShape
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import FLOAT32
from spanwise.layers.attention import scratch_pages
from spanwise.layers.context import ForwardContext, LayerCache
from spanwise.layers.linear import Embedding
from spanwise.layers.weights import Weights
from spanwise.models.fallback import attention
from spanwise.models.fallback.architecture import Architecture, UnfitError, refusing
from spanwise.models.fallback.hooks import final_norm_of, layers_of, tapping
from spanwise.models.fallback.modules import KernelLinear, Modules
from spanwise.models.model import Model, head_of
from spanwise.utils.logs import logger

TRIAL_IDS = range(13, 32)
TOLERANCE = 1e-3


class Fallback(Model):
    """Runs Transformers' own code for a model, once a trial prompt has shown that paged attention reproduces it."""

    recordable = False
    embedding: Embedding

    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        weights.kernels.share_threads_with_torch()
        with refusing(config), torch.no_grad():
            architecture = Architecture(config)
            modules = Modules(architecture, weights)
            self._kernels, self._shape, self._model = weights.kernels, architecture.shape, modules.model
            self._body, self.embedding, self._device = self._model.get_decoder(), modules.embedding, modules.device
            self._kept = modules.kept  # the registry refers to them weakly
            self._layers = layers_of(self._body, self._shape.num_layers)
            self.takes_steering = bool(self._layers)
            if architecture.generates and not modules.lacks_head:
                self.lm_head = self._logits
            elif head_of(config) in ("sequence", "token"):
                self.add_decoder_head(config, weights, self._shape, tied=False)

        def finish() -> None:
            with refusing(config), torch.no_grad():
                rows_seen = self._run_trial()
            for name, linear in modules.lora_linears.items():
                if ".experts." in name or rows_seen.get(linear) != len(TRIAL_IDS):  # an adapter is chosen row by row
                    linear.layer.takes_lora = False
            logger.info("%s runs on the Transformers fallback, slower than a native family.", architecture.name)

        weights.registry.after_packing.append(finish)

    @classmethod
    def shape(cls, config: dict[str, Any]) -> ModelShape:
        with refusing(config):
            return Architecture(config).shape

    def loaded_shape(self, shape: ModelShape) -> ModelShape:
        """Adds the layers' sliding windows, which only the masks of the trial show."""
        full = cast(KeysAndValues, shape.layer_specs[0])
        specs = [
            Window(full.num_kv_heads, full.head_dim, size) if size else shape.layer_specs[0] for size in self._windows
        ]
        return replace(shape, layer_specs=tuple(specs), unsplit_heads=self._heads)

    def forward(self, context: ForwardContext) -> Buffer:
        if context.is_steered:
            with tapping(self._layers, self._kernels, context):
                return self._kernels.upload(self._hidden_states(context)[-1])
        *inputs, final = self._hidden_states(context)
        for index, x in enumerate(inputs):
            context.tap("residual", index, self._kernels.upload(x))
        return self._kernels.upload(final)

    @torch.no_grad()
    def normalise(self, x: Buffer) -> Buffer:
        if self._norm is None:
            return super().normalise(x)
        return self._kernels.upload(self._norm(self._kernels.as_tensor(x)))

    @torch.no_grad()
    def _hidden_states(self, context: ForwardContext, checks: bool = False) -> list[Tensor]:
        """Each layer's input, and then the final hidden states."""
        kernels = self._kernels.with_exact_attention() if checks else self._kernels  # TF32 would fail the trial
        paging = attention.Paging(kernels, self._shape, context, checks)
        with paging.in_use():
            output = self._run_body(
                # The rows may be a caller's own, and some models scale them in place.
                inputs_embeds=kernels.as_tensor(context.embeddings)[:, None].clone(),
                position_ids=kernels.as_tensor(context.inputs["positions"])[:, None].long(),
                use_cache=False,
                output_hidden_states=True,
            )
        self._windows, self._heads = paging.windows, paging.num_heads
        return [states[:, 0] for states in (*output.hidden_states[:-1], output.last_hidden_state)]

    @torch.no_grad()
    def _logits(self, x: Buffer, *, out: Buffer | None = None) -> Buffer:
        """The model's own code runs, so whatever it does around its LM head is kept."""
        kernels = self._kernels
        logits = kernels.upload(
            self._model(inputs_embeds=kernels.as_tensor(x)[None].clone(), use_cache=False).logits[0]
        )
        if out is not None:
            kernels.copy(logits, out)
        return logits if out is None else out

    def _run_trial(self) -> dict[Any, int]:
        """Runs a short prompt on the model's own attention, then on Spanwise's. Gives each matmul's number of rows.

        If a matmul's input in the second run nearly equals that in the first, it is given the first again. Otherwise,
        kernels that round their inputs would grow the last bits into differences that could hide a fault.
        """
        inputs: dict[Any, Tensor] = {}
        outputs, child_outputs = [], dict[nn.Module, Any]()

        def reuse_first_input(module: Any, arguments: tuple[Tensor]) -> Tensor:
            first = inputs.setdefault(module, (x := arguments[0]).clone())
            return first.reshape(x.shape) if _agree(x, first) else x

        kernels = self._kernels
        rows = kernels.as_tensor(kernels.lookup(self.embedding.matrix, list(range(TRIAL_IDS.stop))))
        self._model.get_input_embeddings().weight = nn.Parameter(rows, requires_grad=False)
        with ExitStack() as hooks:
            for module in self._model.modules():
                if isinstance(module, KernelLinear):
                    hooks.enter_context(module.register_forward_pre_hook(reuse_first_input))
            hooks.enter_context(self._body.register_forward_hook(lambda *call: outputs.append(call[2])))
            for child in self._body.children():
                hooks.enter_context(child.register_forward_hook(lambda own, _, out: child_outputs.update({own: out})))
            ids = torch.tensor([TRIAL_IDS], device=self._device)
            whole = self._model(input_ids=ids, use_cache=False)
            self._norm = final_norm_of(self._body, outputs[0].last_hidden_state, child_outputs)
            self._switch_to_paged_attention(type(outputs[0]))
            states = self._hidden_states(self._trial_context(), checks=True)
            pairs = [(states[-1], outputs[0].last_hidden_state)]
            if self.lm_head is not None:
                pairs.append((kernels.as_tensor(self.lm_head(kernels.upload(states[-1]))), whole.logits))
        if [x.shape[1] for x in states] != [self._shape.hidden_size] * (self._shape.num_layers + 1):
            raise UnfitError("its hidden states are not one of hidden_size for each layer")
        if self.lm_head is not None and whole.logits.shape[-1] != self._shape.vocab_size:
            raise UnfitError("it does not give one logit for each token")
        if not all(_agree(*pair) for pair in pairs):
            raise UnfitError("on a trial prompt, paged attention did not reproduce its own forward pass")
        return {module: math.prod(x.shape[:-1]) for module, x in inputs.items()}

    def _switch_to_paged_attention(self, output: Any) -> None:
        """Also makes the base model's `forward` return its input, so that the whole model runs only its head."""
        for module in self._model.modules():
            if hasattr(getattr(module, "config", None), "_attn_implementation"):
                module.config._attn_implementation = attention.NAME
        self._run_body = self._body.forward
        self._body.forward = lambda *_, inputs_embeds, **__: output(last_hidden_state=inputs_embeds)

    def _trial_context(self) -> ForwardContext:
        kernels, count = self._kernels, math.ceil(len(TRIAL_IDS) / PAGE)
        rows = np.arange(len(TRIAL_IDS), dtype=np.int32)
        columns = {"positions": rows, "cache_positions": rows, "context_lens": rows + 1, "page_offsets.0": rows * 0}
        batch = kernels.batch(self.embedding.lookup(list(TRIAL_IDS)), columns, rows[:count])
        pages = scratch_pages(count, cast(KeysAndValues, self._shape.layer_specs[0]), FLOAT32, kernels)
        return ForwardContext(batch, [LayerCache(pages, 0)] * self._shape.num_layers)


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Compares row by row, because a model's first position often dwarfs the others. NaN agrees with nothing."""
    if found.numel() != expected.numel():
        return False
    error = (found.reshape(expected.shape) - expected).norm(dim=-1)
    return bool((error <= TOLERANCE * expected.norm(dim=-1)).all())
