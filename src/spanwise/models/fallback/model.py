"""A decoder whose arithmetic is Transformers', on Spanwise's cache and matrix kernels."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from spanwise.config import ModelShape
from spanwise.kernels.interface import PAGE, Batch, page_shape
from spanwise.layers.weights import PendingMatrix, Weights
from spanwise.models.fallback import attention
from spanwise.models.fallback.architecture import Architecture, UnfitError, refusing
from spanwise.models.fallback.modules import Modules, Product
from spanwise.models.model import Model, head_of
from spanwise.utils.logs import logger

TRIAL_IDS = range(13, 32)
TOLERANCE = 1e-3


class Fallback(Model):
    recordable = False

    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        weights.kernels.share_threads_with_torch()
        with refusing(config), torch.no_grad():
            architecture = Architecture(config)
            modules = Modules(architecture, weights)
            self._kernels, self._shape, self._model = weights.kernels, architecture.shape, modules.model
            self._body, self.embedding = self._model.get_decoder(), modules.embedding
            if architecture.generates:
                self.head = self._logits
            elif head_of(config) in ("sequence", "token"):
                self.add_decoder_head(config, weights, self._shape, tied=False)

        def finish() -> None:
            with refusing(config), torch.no_grad():
                rows_met = self._try()
            for name, product in modules.tunable.items():
                if ".experts." in name or rows_met.get(product) != len(TRIAL_IDS):  # an adapter is chosen row by row
                    del weights.lora.targets[name]
            logger.info("%s runs on the Transformers fallback, slower than a native family.", architecture.name)

        weights.listed.append(PendingMatrix(lambda _: 0, False, finish))  # last, once the matrices are known to fit

    @classmethod
    def shape(cls, config: dict[str, Any]) -> ModelShape:
        with refusing(config):
            return Architecture(config).shape

    def states(self, x: Tensor, batch: Batch, caches: list[Tensor]) -> Iterator[Tensor]:
        yield from self._states(x, batch, caches)

    @torch.no_grad()
    def _states(self, x: Tensor, batch: Batch, caches: list[Tensor], checks: bool = False) -> list[Tensor]:
        kernels = self._kernels.with_exact_attention() if checks else self._kernels  # TF32 would fail the trial
        with attention.Paging(kernels, self._shape, batch, list(caches), checks).in_use():
            output = self._run_body(
                inputs_embeds=x[:, None].clone(),  # the rows may be a caller's own, and some models scale in place
                position_ids=batch.positions[:, None].long(),
                use_cache=False,
                output_hidden_states=True,
            )
        return [states[:, 0].contiguous() for states in (*output.hidden_states[:-1], output.last_hidden_state)]

    @torch.no_grad()
    def _logits(self, x: Tensor, *, out: Tensor | None = None) -> Tensor:
        """The model's own code runs, so whatever it does around its output layer is kept."""
        logits: Tensor = self._model(inputs_embeds=x[None].clone(), use_cache=False).logits[0]
        return logits if out is None else out.copy_(logits)

    def _try(self) -> dict[Any, int]:
        """Runs a short prompt on the model's own attention, then on Spanwise's. Gives the rows that each product met.

        A product whose second input is all but its first is given the first again. Otherwise, kernels that round
        their inputs would grow the last bits into differences that could hide a fault.
        """
        inputs: dict[Any, Tensor] = {}
        outputs = []

        def steady(module: Any, arguments: tuple[Tensor]) -> Tensor:
            first = inputs.setdefault(module, (x := arguments[0]).clone())
            return first.reshape(x.shape) if _agree(x, first) else x

        rows = self._kernels.lookup(self.embedding.matrix, list(range(TRIAL_IDS.stop)))
        self._model.get_input_embeddings().weight = nn.Parameter(rows, requires_grad=False)
        with ExitStack() as hooks:
            for module in self._model.modules():
                if isinstance(module, Product):
                    hooks.enter_context(module.register_forward_pre_hook(steady))
            hooks.enter_context(self._body.register_forward_hook(lambda *call: outputs.append(call[2])))
            ids = torch.tensor([TRIAL_IDS], device=self._kernels.device)
            whole = self._model(input_ids=ids, use_cache=False)
            self._take_over(type(outputs[0]))
            states = self._states(self.embedding.lookup(list(TRIAL_IDS)), *self._trial_step(), checks=True)
            pairs = [(states[-1], outputs[0].last_hidden_state)]
            if hasattr(self, "head"):
                pairs.append((self.head(states[-1]), whole.logits))
        if [x.shape[1] for x in states] != [self._shape.hidden_size] * (self._shape.layers + 1):
            raise UnfitError("its hidden states are not one of hidden_size for each layer")
        if hasattr(self, "head") and whole.logits.shape[-1] != self._shape.vocab_size:
            raise UnfitError("it does not give one logit for each token")
        if not all(_agree(*pair) for pair in pairs):
            raise UnfitError("on a trial prompt, paged attention did not reproduce its own forward pass")
        return {module: math.prod(x.shape[:-1]) for module, x in inputs.items()}

    def _take_over(self, output: Any) -> None:
        """From now on the body attends by pages. When the whole model calls it, it hands back what it is given."""
        for module in self._model.modules():
            if hasattr(getattr(module, "config", None), "_attn_implementation"):
                module.config._attn_implementation = attention.NAME
        self._run_body = self._body.forward
        self._body.forward = lambda *_, inputs_embeds, **__: output(last_hidden_state=inputs_embeds)

    def _trial_step(self) -> tuple[Batch, list[Tensor]]:
        shape, count = self._shape, len(TRIAL_IDS)
        rows, zeros, pages = list(range(count)), [0] * count, list(range(math.ceil(count / PAGE)))
        size = shape.layers, len(pages), *page_shape(shape.kv_heads, shape.head_dim)
        batch = self._kernels.batch([rows, zeros, rows, [row + 1 for row in rows], zeros, [-1] * count, pages])
        return batch, list(torch.zeros(size, dtype=torch.float32, device=self._kernels.device))


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Row by row, because a model's first position often dwarfs the others. NaN agrees with nothing."""
    if found.numel() != expected.numel():
        return False
    error = (found.reshape(expected.shape) - expected).norm(dim=-1)
    return bool((error <= TOLERANCE * expected.norm(dim=-1)).all())
