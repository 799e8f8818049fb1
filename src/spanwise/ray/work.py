"""What a Ray Data stage does with each row. Ray's driver imports this file, so the engine is imported lazily."""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from spanwise.core.errors import CheckpointError, InvalidInputError
from spanwise.geo import require_extra
from spanwise.geo.options import SceneOptions, path_of, paths_of
from spanwise.options import EngineArgs
from spanwise.outputs import RequestOutput
from spanwise.pooling_params import PoolingParams
from spanwise.ray.replicas import Replicas
from spanwise.sampling_params import RequestOutputKind, SamplingParams
from spanwise.utils import checks

if TYPE_CHECKING:
    from spanwise.async_llm import AsyncLLM

T = TypeVar("T")
Row = dict[str, Any]
Column = str | Callable[[Row], Any]
"""A column's name, or a function that makes the value from the row."""


class Stage:
    """One replica's actor. Ray calls it for several batches at once, and their rows share the engine's steps."""

    def __init__(self, work: Work, replicas: Replicas) -> None:
        replicas.set_thread_count()
        from spanwise.async_llm import AsyncLLM

        self._work, self._llm = work, AsyncLLM(replicas.engine_args)

    async def __call__(self, table: Any) -> Any:
        import pyarrow as pa

        self._work.check_columns(table.column_names)
        results = await asyncio.gather(*map(self._result, table.to_pylist()))
        for name, kind in {**self._work.outputs(), "error": pa.string()}.items():
            table = table.append_column(name, pa.array([result.get(name) for result in results], kind))
        return table

    async def _result(self, row: Row) -> Row:
        try:
            return await self._work.run(self._llm, row)
        except (InvalidInputError, CheckpointError) as error:  # any other error fails the whole job
            return {"error": str(error).encode(errors="replace").decode()}


class Work(ABC):
    """One kind of stage: the columns that it reads and adds, and how it computes a row."""

    @abstractmethod
    def inputs(self) -> Iterable[Column]:
        """The columns that it reads."""

    @abstractmethod
    def outputs(self) -> dict[str, Any]:
        """Each new column's Arrow type, stated so that a batch of failed rows has the same schema as any other."""

    @abstractmethod
    async def run(self, llm: AsyncLLM, row: Row) -> Row:
        """Computes one row's new columns."""

    def rows_at_once(self, args: EngineArgs) -> int:
        """The number of rows that keeps one engine busy."""
        return args.max_num_seqs or 256

    def check_columns(self, names: Sequence[str]) -> None:
        """Refuses a data set that lacks an input column, or already has an output column."""
        for column in self.inputs():
            if not callable(column) and column not in names:
                message = f"The data set has no column {column!r}: name one of {list(names)}, or pass a function."
                raise InvalidInputError(message, "dataset")
        if taken := [name for name in (*self.outputs(), "error") if name in names]:
            message = f"The data set has a column {taken[0]!r}, which this stage adds: rename or drop it first."
            raise InvalidInputError(message, "dataset")


@dataclass
class Generation(Work):
    """Completes a prompt or answers a conversation. `params` and `lora_request` may be functions of the row."""

    prompt: Column
    params: Any
    lora_request: Any
    extract: Callable[[RequestOutput], Any] | None
    template: dict[str, Any] | None = None
    """Keywords of `Conversation` if the prompts are chat messages, and otherwise None."""

    def __post_init__(self) -> None:
        if self.params is not None and not callable(self.params):
            self._final_only(self.params)

    def inputs(self) -> Iterable[Column]:
        return [self.prompt]

    def outputs(self) -> dict[str, Any]:
        import pyarrow as pa

        return {
            "generated_text": pa.string(),
            "generated_token_ids": pa.list_(pa.int32()),
            "finish_reason": pa.string(),
            "num_prompt_tokens": pa.int32(),
            **({"extracted": None} if self.extract else {}),
        }

    async def run(self, llm: AsyncLLM, row: Row) -> Row:
        from spanwise.prompts.chat.conversation import Conversation

        if self.template is None:
            prompt = await _prompt(self.prompt, row)
        else:
            prompt = Conversation(_without_nulls(await _cell(self.prompt, row)), **self.template)
        params = await _for_row(self.params, row)
        params = self._final_only(SamplingParams(**llm.input_processor.defaults) if params is None else params)
        adapter = await _for_row(self.lora_request, row)
        result = await _single_output(llm.generate(prompt, params, uuid.uuid4().hex, lora_request=adapter))
        if (first := result.outputs[0]).finish_reason == "error":
            raise InvalidInputError(f"The request failed while it ran: {first.stop_reason}")
        return {
            "generated_text": first.text,
            "generated_token_ids": first.token_ids,
            "finish_reason": first.finish_reason,
            "num_prompt_tokens": len(result.prompt_token_ids),
            "extracted": await _call_user(self._extracted, result) if self.extract else None,
        }

    def _extracted(self, result: RequestOutput) -> Any:
        import pyarrow as pa

        value = self.extract and self.extract(result)
        value = value.tolist() if value is not None and hasattr(value, "tolist") else value
        pa.scalar(value)  # a value that Arrow cannot hold must fail its own row, not the batch
        return value

    def _final_only(self, params: Any) -> SamplingParams:
        """Validates sampling parameters, and returns a copy that asks for the final output only."""
        if not isinstance(params, SamplingParams):
            raise checks.invalid("sampling_params", "a SamplingParams, or a function that gives one", params)
        extras = [
            name
            for name in ("logprobs", "prompt_logprobs", "hidden_states", "attention_layers")
            if getattr(params, name) is not None
        ]
        if (extras := extras + ["n"] * (params.n > 1)) and not self.extract:
            message = f"No column holds the results of {extras[0]}: pass extract, a function of the RequestOutput."
            raise InvalidInputError(message, "extract")
        final = params.clone()
        final.output_kind = RequestOutputKind.FINAL_ONLY
        return final


@dataclass
class Embedding(Work):
    """Embeds a prompt."""

    prompt: Column
    params: PoolingParams | None
    lora_request: Any

    def __post_init__(self) -> None:
        if not isinstance(self.params, PoolingParams | None):
            raise checks.invalid("pooling_params", "a PoolingParams", self.params)
        self.params = (self.params or PoolingParams()).for_task("embed")
        if self.params.hidden_layers is not None:
            raise InvalidInputError("No column holds the results of hidden_layers: leave it out.", "hidden_layers")

    def inputs(self) -> Iterable[Column]:
        return [self.prompt]

    def outputs(self) -> dict[str, Any]:
        import pyarrow as pa

        return {"embedding": pa.list_(pa.float32())}

    async def run(self, llm: AsyncLLM, row: Row) -> Row:
        prompt, adapter = await _prompt(self.prompt, row), await _for_row(self.lora_request, row)
        result = await _single_output(llm.encode(prompt, self.params, uuid.uuid4().hex, lora_request=adapter))
        return {"embedding": result.outputs.array.tolist()}


@dataclass
class Segmentation(Work):
    """Maps a scene. `columns` has the scene, the mask, and each of `options` that differs from row to row."""

    columns: dict[str, Column]
    options: SceneOptions

    def __post_init__(self) -> None:
        require_extra()

    def inputs(self) -> Iterable[Column]:
        return self.columns.values()

    def outputs(self) -> dict[str, Any]:
        import pyarrow as pa

        area = {"value": pa.int32(), "name": pa.string(), "pixels": pa.int64(), "square_km": pa.float64()}
        return {
            "decisions": pa.string(),
            "scene_warnings": pa.list_(pa.string()),
            "scene_classes": pa.list_(pa.struct(area)),
            "scene_embedding": pa.list_(pa.float32()),
        }

    def rows_at_once(self, args: EngineArgs) -> int:
        return 1

    async def run(self, llm: AsyncLLM, row: Row) -> Row:
        from spanwise.geo.job import Job
        from spanwise.geo.running import in_thread, run_async

        async def encode(prompts: list[Any]) -> list[Any]:
            outputs = (llm.encode(prompt, job.params, uuid.uuid4().hex) for prompt in prompts)
            return await asyncio.gather(*map(_single_output, outputs))

        cells: Row = {name: await _cell(column, row) for name, column in self.columns.items()}
        scene, mask = paths_of("scene", cells.pop("scene")), path_of("mask", cells.pop("mask"))
        job = await in_thread(Job, llm.input_processor.pooler, scene, mask, replace(self.options, **cells))
        with contextlib.closing(job):
            result = await run_async(job, encode)
        return {
            "decisions": result.summary,
            "scene_warnings": result.warnings,
            "scene_classes": list(map(vars, result.classes)),
            "scene_embedding": result.embedding,
        }


async def _single_output(outputs: AsyncIterator[T]) -> T:
    (output,) = [output async for output in outputs]
    return output


async def _call_user(function: Callable[[Any], T], argument: Any) -> T:
    """Calls a user's function on a thread, since it may block. An exception in it fails that row alone."""
    try:
        return await asyncio.to_thread(function, argument)
    except Exception as error:
        raise InvalidInputError(f"{type(error).__name__}: {error}") from error


async def _for_row(value: Any, row: Row) -> Any:
    """A setting's value for this row: the setting itself, or its result if it is a function."""
    return await _call_user(value, row) if callable(value) else value


async def _cell(column: Column, row: Row) -> Any:
    if (value := await _call_user(column, row) if callable(column) else row[column]) is None:
        raise InvalidInputError(f"{getattr(column, '__name__', column)} is null in this row.")
    return value


async def _prompt(column: Column, row: Row) -> Any:
    """A row's prompt. Parquet and JSON hold embeddings as a list of lists, which becomes a `[tokens, hidden]` array."""
    value = _without_nulls(await _cell(column, row))
    if isinstance(value, dict):
        return value | {key: await _matrix(value[key]) for key in value.keys() & {"prompt_embeds"}}
    return await _matrix(value)


async def _matrix(value: Any) -> Any:
    is_nested = isinstance(value, list) and value and isinstance(value[0], list | np.ndarray)
    return await _call_user(lambda rows: np.array(rows, np.float32), value) if is_nested else value


def _without_nulls(value: Any) -> Any:
    """Drops null entries. Arrow gives each dictionary the keys of its whole column, which a chat template would see."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    holds_dictionaries = isinstance(value, list) and value and isinstance(value[0], dict)
    return [_without_nulls(item) for item in value] if holds_dictionaries else value
