"""Executes steps: the model runner."""

from collections.abc import Iterable, Sequence

import numpy as np

from spanwise.cache.capacity import GpuRoom, kv_dtype, plan_capacity
from spanwise.core.span import Span
from spanwise.core.step import Run, Step, Tap
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import FLOAT32, KV_TYPES, Array
from spanwise.loading.live_weights import LiveWeights
from spanwise.loading.loader import LoadedModel
from spanwise.lora.adapter import Adapter
from spanwise.options import EngineArgs
from spanwise.runner.cache_tensors import CacheTensors, EncoderScratch, LayerMemory
from spanwise.runner.inputs import EmbeddingBuilder, batch_inputs
from spanwise.runner.output import RunnerOutput
from spanwise.runner.tables import Tables
from spanwise.runner.tile_encoder import TileEncoder
from spanwise.runner.variants import VariantForwards, Variants, by_variant, variant_of

LOGITS_BYTES = 20 << 20  # at a time, so that memory does not follow prompt length times vocabulary


class ModelRunner:
    """Owns the KV cache's memory. Under tensor parallelism, workers run the layers and hold the keys and values."""

    def __init__(
        self,
        loaded: LoadedModel,
        args: EngineArgs,
        draft: LoadedModel | None = None,
        copies: Sequence[LoadedModel] = (),
    ) -> None:
        """A `draft` model on the same GPU is left room for a cache of its own. `copies` take its new weights too."""
        self.loaded, self._workers, shape, kernels = loaded, None, loaded.shape, loaded.kernels
        draft_shape, gpu_bytes = draft.shape if draft else None, loaded.gpu_bytes + (draft.gpu_bytes if draft else 0)
        if args.tensor_parallel_size > 1:
            from spanwise.runner.distributed.group import WorkerGroup

            self._workers = WorkerGroup(loaded, args, gpu_bytes, draft_shape)
            capacity, layout = self._workers.capacity, self._workers.capacity.layout.without_layers()
        else:
            gpu = GpuRoom.of(args, *kernels.gpu_bytes(), gpu_bytes) if kernels.on_gpu else None
            layout = (capacity := plan_capacity(args, shape, gpu, draft_shape)).layout
        self.capacity, self._layout, self._args = capacity, layout, args
        self.weights, self._variants = LiveWeights(loaded, args.exact, copies), Variants(loaded, args.bits)
        self._tiles, self.tables = TileEncoder(self._variants), Tables(loaded)
        self._is_settled = True
        self._cache: CacheTensors | None = None
        self._allocate()
        self.cache_bytes = self.memory.bytes + (self._workers.cache_bytes if self._workers else 0)
        # On a GPU, each slice of a step's logits would be one more wait for the device.
        rows = max(
            capacity.max_num_seqs if kernels.on_gpu and shape.causal else 1, LOGITS_BYTES // (4 * shape.vocab_size)
        )
        self._logits = kernels.zeros((rows, shape.vocab_size), FLOAT32)

    def execute(self, step: Step) -> RunnerOutput:
        """Runs a step: its block copies, one stage of the vision tower, and then the forward pass."""
        loaded, cache = self.loaded, self._cache
        output = self._output()
        for holder in (cache, self._workers) if step.copies else ():
            if holder is not None:
                holder.copy(step.copies)
        if step.to_encode is not None and (embeddings := self._tiles.advance(step.to_encode)) is not None:
            output.encoded = loaded.kernels.download(embeddings)
        if step.runs:
            passes = by_variant(step.runs)
            *tapped, output.final = self._run_passes(passes, step.taps)
            output.taps, rows = dict(zip((tap for tap in step.taps if tap.name == "residual"), tapped, strict=True)), 0
            runs = sum(passes, ())
            for run in runs:
                output.first_rows[run.sequence_id], rows = rows - run.start, rows + run.length
            for first, *_ in passes if step.taps else ():
                output.pass_rows[variant_of(first.adapter)] = output.first_rows[first.sequence_id] + first.start
            if rows == len(runs):
                output.single_rows = [(run.sequence_id, run.start) for run in runs]
        return output

    def embed(self, inputs: Iterable[tuple[Iterable[Span], Adapter | None]], with_extra: bool = True) -> Buffer:
        """The input embeddings of some spans under their adapters, `[rows, hidden size]`, and any extra inputs."""
        loaded = self.loaded
        extra = loaded.model.extra_inputs if with_extra else None
        builder = EmbeddingBuilder(loaded.kernels, self.tables, self._tiles.encode, extra, loaded.shape.hidden_size)
        return builder.build(inputs)

    def unembed(self, states: Array, norm: bool, adapter: Adapter | None) -> Array:
        """From `[rows, hidden size]` to `[rows, vocabulary]`, through the final norm first if asked."""
        kernels, logits = self.loaded.kernels, np.empty((len(states), self.loaded.shape.vocab_size), FLOAT32)
        x, changes = kernels.upload(states), adapter and adapter.layers
        if norm:
            x = (self._variants.of(changes).loaded if changes else self.loaded).model.normalise(x)
        for rows, own in self._output().logits(x, [adapter] * len(states)):
            logits[rows] = kernels.download(own)
        return logits

    def load_weights(self, tensors: dict[str, Array]) -> None:
        """Takes what `UpdateChecker` gave. Call `settle` before the model is next used."""
        self._is_settled = False
        self.weights.write(tensors)
        if self._workers:
            self._workers.call("load_weights", tensors)

    def settle(self) -> None:
        """Finishes packing new or dropped weights, if there are any."""
        if not self._is_settled:
            self.weights.settle()
            self._forget_adapters()
            if self._workers:
                self._workers.call("settle")
            self._is_settled = True

    def free_cache(self) -> None:
        """Frees the KV cache and the recorded passes, until `allocate_cache`."""
        self._cache = None
        del self.memory, self._forward
        self.loaded.kernels.trim_memory()
        if self._workers:
            self._workers.free_cache()

    def allocate_cache(self) -> None:
        if self._workers:
            self._workers.call("allocate", self.capacity)
        self._allocate()

    def drop_weights(self, forgets: bool) -> None:
        """Frees a GPU's matrices until `settle`. With `forgets`, frees the host's too, as `LiveWeights.drop`."""
        self._is_settled = False
        if forgets or self.loaded.kernels.on_gpu:
            self.weights.drop(forgets)
            self._forget_adapters()
            self.loaded.kernels.trim_memory()
        if self._workers:
            self._workers.call("drop_weights", forgets)

    def _allocate(self) -> None:
        shape, kernels, capacity = self.loaded.shape, self.loaded.kernels, self.capacity
        dtype, max_rows = KV_TYPES[kv_dtype(self._args, shape)], None if self._args.enforce_eager else capacity.max_rows
        self._cache = CacheTensors(self._layout, capacity.blocks, dtype, kernels) if shape.causal else None
        self.memory: LayerMemory = self._cache or EncoderScratch(shape, capacity, kernels)
        self._forward = self._workers or VariantForwards(self._variants, self.memory.layers, max_rows)

    def _forget_adapters(self) -> None:
        """Drops what was made from the old weights: adapters' variants and tables, and a tile that was under way."""
        self._variants.forget()
        self._tiles, self.tables = TileEncoder(self._variants), Tables(self.loaded)

    def _attention(self, variant: bytes | None, layer: int, rows: range, length: int) -> Array:
        return self._forward.attention(variant, layer, rows, length)

    def _output(self) -> RunnerOutput:
        kernels, lm_head = self.loaded.kernels, self.loaded.model.lm_head
        return RunnerOutput(kernels, lm_head, self.tables, self._logits, self._cache, self._attention)

    def _run_passes(self, passes: list[tuple[Run, ...]], taps: tuple[Tap, ...]) -> list[Buffer]:
        """The activations at the "residual" `taps` and then the final hidden states, each with all the passes' rows."""
        results = []
        for runs in passes:
            embeddings = self.embed([(run.spans, run.adapter) for run in runs])
            results.append(
                self._forward(embeddings, inputs := batch_inputs(runs, self.memory, self.loaded.shape), taps)
            )
            if self._cache is not None:
                self._cache.store_hidden_states(inputs.columns, inputs.page_table, results[-1][-1])
        if len(results) == 1:
            return results[0]
        return [self.loaded.kernels.concat(parts) for parts in zip(*results, strict=True)]

    def close(self) -> None:
        """Ends the tensor-parallel workers, if there are any."""
        if self._workers:
            self._workers.close()

    def interrupt(self) -> None:
        """Kills the tensor-parallel workers, so that a step that waits for them ends. Any thread may call it."""
        if self._workers:
            self._workers.interrupt()

    @property
    def failure(self) -> str | None:
        """Why the workers have stopped, or None while steps can run."""
        return self._workers.failure if self._workers else None
