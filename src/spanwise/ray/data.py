"""Stages for Ray Data. Each keeps its input's columns, and adds its own and `error`."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from spanwise.geo.options import SceneOptions
from spanwise.lora.request import LoRARequest
from spanwise.outputs import RequestOutput
from spanwise.pooling_params import PoolingParams
from spanwise.ray.replicas import Replicas
from spanwise.ray.work import Column, Embedding, Generation, Row, Segmentation, Stage, Work
from spanwise.sampling_params import SamplingParams
from spanwise.utils import checks
from spanwise.utils.declarations import options_of
from spanwise.utils.logs import logger

if TYPE_CHECKING:
    from ray.data import Dataset

Model = str | os.PathLike[str]
Adapters = LoRARequest | Callable[[Row], LoRARequest | None] | None
Sampling = SamplingParams | Callable[[Row], SamplingParams] | None


def generate(
    dataset: Dataset,
    model: Model,
    sampling_params: Sampling = None,
    *,
    prompt: Column = "prompt",
    lora_request: Adapters = None,
    extract: Callable[[RequestOutput], Any] | None = None,
    batch_size: int = 64,
    **options: Any,
) -> Dataset:
    """Completes each row's prompt. `options` are `num_replicas`, `num_cpus`, `num_gpus` and those of `LLM`."""
    return _apply(dataset, Generation(prompt, sampling_params, lora_request, extract), model, batch_size, options)


def chat(
    dataset: Dataset,
    model: Model,
    sampling_params: Sampling = None,
    *,
    messages: Column = "messages",
    tools: list[dict[str, Any]] | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    lora_request: Adapters = None,
    extract: Callable[[RequestOutput], Any] | None = None,
    batch_size: int = 64,
    **options: Any,
) -> Dataset:
    """Answers each row's conversation, as `generate` completes a prompt."""
    template = {"tools": tools, "variables": chat_template_kwargs or {}}
    work = Generation(messages, sampling_params, lora_request, extract, template)
    return _apply(dataset, work, model, batch_size, options)


def embed(
    dataset: Dataset,
    model: Model,
    pooling_params: PoolingParams | None = None,
    *,
    prompt: Column = "prompt",
    lora_request: Adapters = None,
    batch_size: int = 256,
    **options: Any,
) -> Dataset:
    """Adds each row's `embedding`."""
    return _apply(dataset, Embedding(prompt, pooling_params, lora_request), model, batch_size, options)


def segment(
    dataset: Dataset,
    model: Model,
    *,
    scene: Column = "scene",
    mask: Column = "mask",
    preview: Column | None = None,
    probabilities: Column | None = None,
    polygons: Column | None = None,
    **options: Any,
) -> Dataset:
    """Maps each row's scene with Prithvi. `options` also takes those of `spanwise segment`, or functions of the row."""
    settings = {name: options.pop(name) for name in options_of(SceneOptions) if name in options}
    columns = {"scene": scene, "mask": mask, "preview": preview, "probabilities": probabilities, "polygons": polygons}
    columns |= {name: settings.pop(name) for name in list(settings) if callable(settings[name])}
    work = Segmentation({name: column for name, column in columns.items() if column}, SceneOptions(**settings))
    return _apply(dataset, work, model, 1, options)


def _apply(dataset: Dataset, work: Work, model: Model, batch_size: int, options: dict[str, Any]) -> Dataset:
    """Maps `work` over the data set on a pool of replicas."""
    replicas = Replicas.from_options({"model": model, **options})
    checks.integer("batch_size", batch_size, 1)

    import ray.data

    if not isinstance(dataset, ray.data.Dataset):
        problem = f"dataset is a {type(dataset).__name__}, not a Ray Dataset"
        raise checks.refusal("dataset", problem, "make one with ray.data.from_items")
    if schema := dataset.schema(fetch_if_missing=False):
        work.check_columns(schema.names)

    # A Ray Data block goes to one replica whole, so a large one would leave the others idle.
    blocks = dataset.repartition(target_num_rows_per_block=batch_size)
    if 0 <= ray.cluster_resources().get("CPU", 0) - replicas.total_cpus < 1:
        logger.info("The replicas will hold every CPU of the cluster, so their input is read first.")
        blocks = blocks.materialize()
    # One batch more than the engine runs at once, so that rows are waiting whenever others finish.
    calls = math.ceil(work.rows_at_once(replicas.engine_args) / batch_size) + 1
    pool = ray.data.ActorPoolStrategy(
        size=replicas.num_replicas, max_concurrent_calls_per_actor=calls, max_tasks_in_flight_per_actor=calls
    )
    return blocks.map_batches(
        Stage,
        fn_constructor_args=(work, replicas),
        batch_size=batch_size,
        batch_format="pyarrow",
        compute=pool,
        udf_modifying_row_count=False,
        **replicas.resources,
    )
