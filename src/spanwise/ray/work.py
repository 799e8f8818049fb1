"""What a stage's replica does with each row. A driver imports this, so the engine is imported late."""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from spanwise.core.errors import CheckpointError, InvalidInputError
from spanwise.geo import require_extra
from spanwise.geo.options import SceneOptions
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
    """One replica. Ray calls it for several batches at once, and their rows share the engine's steps."""

    def __init__(self, work: Work, replicas: Replicas) -> None:
        replicas.take_threads()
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
        except (InvalidInputError, CheckpointError) as error:  # any other is the engine's fault, and fails the job
            return {"error": str(error).encode(errors="replace").decode()}


class Work(ABC):
    @abstractmethod
    def inputs(self) -> Iterable[Column]: ...

    @abstractmethod
    def outputs(self) -> dict[str, Any]:
        """Each new column's Arrow type. Stated, so that a batch of bad rows has the schema of any other."""

    @abstractmethod
    async def run(self, llm: AsyncLLM, row: Row) -> Row: ...

    def rows_at_once(self, args: EngineArgs) -> int:
        return args.max_num_seqs or 256

    def check_columns(self, names: Sequence[str]) -> None:
        for column in self.inputs():
            if not callable(column) and column not in names:
                message = f"The data set has no column {column!r}: name one of {list(names)}, or pass a function."
                raise InvalidInputError(message, "dataset")
        if taken := [name for name in (*self.outputs(), "error") if name in names]:
            message = f"The data set has a column {taken[0]!r}, which this stage adds: rename or drop it first."
            raise InvalidInputError(message, "dataset")


@dataclass
class Generation(Work):
    prompt: Column
    params: Any
    adapter: Any
    extract: Callable[[RequestOutput], Any] | None
    template: dict[str, Any] | None = None
    """Fields of `Conversation`, if the prompts are messages."""

    def __post_init__(self) -> None:
        if self.params is not None and not callable(self.params):
            self._final(self.params)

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
        params = await _setting(self.params, row)
        params = self._final(
            SamplingParams(**llm._background.engine.input_processor.defaults) if params is None else params
        )
        adapter = await _setting(self.adapter, row)
        result = await _only(llm.generate(prompt, params, uuid.uuid4().hex, lora_request=adapter))
        if (first := result.outputs[0]).finish_reason == "error":
            raise InvalidInputError(f"The request failed while it ran: {first.stop_reason}")
        return {
            "generated_text": first.text,
            "generated_token_ids": first.token_ids,
            "finish_reason": first.finish_reason,
            "num_prompt_tokens": len(result.prompt_token_ids),
            "extracted": await _called(self._extracted, result) if self.extract else None,
        }

    def _extracted(self, result: RequestOutput) -> Any:
        import pyarrow as pa

        value = self.extract and self.extract(result)
        value = value.tolist() if value is not None and hasattr(value, "tolist") else value
        pa.scalar(value)  # what Arrow cannot hold must fail its own row, and not the batch
        return value

    def _final(self, params: Any) -> SamplingParams:
        if not isinstance(params, SamplingParams):
            raise checks.invalid("sampling_params", "a SamplingParams, or a function that gives one", params)
        extras = [
            name for name in ("logprobs", "prompt_logprobs", "hidden_states") if getattr(params, name) is not None
        ]
        if (extras := extras + ["n"] * (params.n > 1)) and not self.extract:
            message = f"No column holds what {extras[0]} adds: pass extract, a function of the RequestOutput."
            raise InvalidInputError(message, "extract")
        final = params.clone()
        final.output_kind = RequestOutputKind.FINAL_ONLY
        return final


@dataclass
class Embedding(Work):
    prompt: Column
    params: PoolingParams | None
    adapter: Any

    def __post_init__(self) -> None:
        if not isinstance(self.params, PoolingParams | None):
            raise checks.invalid("pooling_params", "a PoolingParams", self.params)
        self.params = (self.params or PoolingParams()).for_task("embed")

    def inputs(self) -> Iterable[Column]:
        return [self.prompt]

    def outputs(self) -> dict[str, Any]:
        import pyarrow as pa

        return {"embedding": pa.list_(pa.float32())}

    async def run(self, llm: AsyncLLM, row: Row) -> Row:
        prompt, adapter = await _prompt(self.prompt, row), await _setting(self.adapter, row)
        result = await _only(llm.encode(prompt, self.params, uuid.uuid4().hex, lora_request=adapter))
        return {"embedding": result.outputs.data.tolist()}


@dataclass
class Segmentation(Work):
    paths: dict[str, Column]
    options: SceneOptions

    def __post_init__(self) -> None:
        require_extra()

    def inputs(self) -> Iterable[Column]:
        return self.paths.values()

    def outputs(self) -> dict[str, Any]:
        import pyarrow as pa

        return {"decisions": pa.string()}

    def rows_at_once(self, args: EngineArgs) -> int:
        return 1

    async def run(self, llm: AsyncLLM, row: Row) -> Row:
        from spanwise.geo.job import Job
        from spanwise.geo.products import check_destinations

        paths: Row = {name: _path(name, await _cell(column, row)) for name, column in self.paths.items()}
        scene, mask = paths.pop("scene"), paths.pop("mask")
        options = replace(self.options, **paths)
        check_destinations(scene, mask, options)
        with contextlib.closing(Job(llm._background.engine.input_processor.pooler, scene, mask, options)) as job:
            await asyncio.to_thread(job.open)
            while prompts := await asyncio.to_thread(job.next_prompts):
                tiles = await asyncio.gather(*(_only(llm.encode(each, None, uuid.uuid4().hex)) for each in prompts))
                await asyncio.to_thread(job.write, [tile.outputs.data for tile in tiles])
            await asyncio.to_thread(job.commit)
        return {"decisions": job.decisions}


async def _only(outputs: AsyncIterator[T]) -> T:
    (output,) = [output async for output in outputs]
    return output


async def _called(function: Callable[[Any], T], argument: Any) -> T:
    """A user's function may open a file, or fail on one row."""
    try:
        return await asyncio.to_thread(function, argument)
    except Exception as error:
        raise InvalidInputError(f"{type(error).__name__}: {error}") from error


async def _setting(value: Any, row: Row) -> Any:
    return await _called(value, row) if callable(value) else value


async def _cell(column: Column, row: Row) -> Any:
    if (value := await _called(column, row) if callable(column) else row[column]) is None:
        raise InvalidInputError(f"{getattr(column, '__name__', column)} is null in this row.")
    return value


async def _prompt(column: Column, row: Row) -> Any:
    """Parquet and JSON hold a matrix as a list of lists."""
    value = _without_nulls(await _cell(column, row))
    if isinstance(value, dict):
        return value | {key: await _matrix(value[key]) for key in value.keys() & {"prompt_embeds"}}
    return await _matrix(value)


async def _matrix(value: Any) -> Any:
    is_nested = isinstance(value, list) and value and isinstance(value[0], list | np.ndarray)
    return await _called(lambda rows: np.array(rows, np.float32), value) if is_nested else value


def _without_nulls(value: Any) -> Any:
    """Arrow gives each dictionary of a column the keys of all the others, and a chat template would see them."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    holds_dictionaries = isinstance(value, list) and value and isinstance(value[0], dict)
    return [_without_nulls(item) for item in value] if holds_dictionaries else value


def _path(name: str, value: Any) -> Path:
    if not isinstance(value, str | Path) or "\0" in str(value):
        raise checks.invalid(name, "a path", value)
    return Path(value)
