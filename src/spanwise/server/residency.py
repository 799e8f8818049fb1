"""Loads a server's models, at start-up and on demand, and unloads the idle ones."""

import asyncio
import contextlib
import gc
import os
import time
from collections.abc import Iterator
from dataclasses import replace

from spanwise.async_llm import AsyncLLM
from spanwise.cache.sharing import Tenant, share_memory
from spanwise.core.errors import CheckpointError, InvalidInputError, SpanwiseError
from spanwise.kernels.memory import release_gpu_memory
from spanwise.kernels.openmp import ThreadLimit
from spanwise.options import EngineArgs
from spanwise.server.http.errors import ApiError
from spanwise.server.served_model import ServedModel
from spanwise.server.service import Service
from spanwise.utils import machine
from spanwise.utils.logs import logger

SECONDS_BETWEEN_SWEEPS = 0.25


class Residency:
    """Decides which models are in memory. Loads and unloads run one at a time, off the event loop."""

    def __init__(self, models: list[ServedModel]) -> None:
        self._models, self._memory = models, machine.available_memory()
        self._loading: dict[ServedModel, asyncio.Task[Service]] = {}
        self._changing = asyncio.Lock()

    def start(self) -> None:
        """Loads every model, which fetches and checks all its files, and keeps those that are not on demand."""
        first, *others = self._models
        if not others and not first.args.load_on_demand and first.args.unload_after_idle is None:
            first.load()
            return
        models, tenants = sorted(self._models, key=lambda model: model.args.load_on_demand), []
        for model in models:
            with _naming_model(model):
                model.load()
            tenants.append(tenant := Tenant(model.engine_args, model.footprint, model.args.load_on_demand))
            if tenant.on_demand or (others and tenant.is_flexible and tenant.footprint.gpu_total):  # it fills the GPU
                _free(model.withdraw())
        for model, engine_args in zip(models, share_memory(tenants, self._memory), strict=True):
            with _naming_model(model):
                _resize(model, engine_args)
        _go_offline()

    async def service_of(self, model: ServedModel) -> Service:
        """Loads the model if need be. Callers that wait together share one load, which goes on if they all leave."""
        if model.service is not None:
            return model.service
        if model not in self._loading:
            self._loading[model] = task = asyncio.create_task(self._load(model))
            task.add_done_callback(lambda done: done.cancelled() or done.exception())  # it is logged already
        return await asyncio.shield(self._loading[model])

    async def sweep(self) -> None:
        """Unloads each model that has been idle for its `unload_after_idle`. It runs until it is cancelled."""
        limits = {model: seconds for model in self._models if (seconds := model.args.unload_after_idle) is not None}
        while limits:
            await asyncio.sleep(SECONDS_BETWEEN_SWEEPS)
            for model, seconds in limits.items():
                async with self._changing:
                    if model.may_unload and time.monotonic() - model.last_used >= seconds:
                        try:
                            await _unload(model, f"it has been idle for {seconds:g} s")
                        except Exception:  # the other models must still leave
                            logger.exception("The model %r could not be unloaded cleanly.", model.name)

    async def _load(self, model: ServedModel) -> Service:
        try:
            async with self._changing:
                await self._make_room(model)
                return await asyncio.to_thread(_load_beside_others, model)
        except ApiError:
            raise
        except Exception as error:
            is_explained = isinstance(error, SpanwiseError)
            logger.error("The model %r could not be loaded: %s", model.name, error, exc_info=not is_explained)
            cause = str(error) if is_explained else "The server's log has the cause."
            message = f"The model {model.name!r} could not be loaded, and the next request tries again. {cause}"
            raise ApiError(503, message, "model") from None
        finally:
            del self._loading[model]

    async def _make_room(self, model: ServedModel) -> None:
        """Unloads idle models, the least recently used first, until this one fits with every KV cache full."""
        while True:
            loaded = [other for other in self._models if other.service is not None and other.footprint.on_host]
            if (excess := sum(each.footprint.on_host for each in (model, *loaded)) - self._memory) <= 0:
                return
            idle = [other for other in loaded if other.may_unload]
            if sum(other.footprint.on_host for other in idle) < excess:
                message = f"There is no memory for the model {model.name!r} beside those in use: retry shortly."
                raise ApiError(503, message, "model")
            await _unload(min(idle, key=lambda other: other.last_used), f"{model.name!r} needs its memory")


def _resize(model: ServedModel, engine_args: EngineArgs) -> None:
    """Gives a model the KV cache that `engine_args` names. Unless it is on demand, it ends up loaded."""
    before, size = model.footprint, engine_args.kv_cache_memory_bytes
    is_resized = engine_args != model.engine_args and size != before.cache
    model.engine_args = engine_args
    if model.args.load_on_demand:
        if is_resized and size and size >= before.context:
            model.footprint = replace(before, cache=size)
        elif is_resized:  # its context may shrink, or not fit
            model.load()
            _free(model.withdraw())
    elif is_resized or model.service is None:
        logger.info("Loading %r again, with its share of the memory for KV caches.", model.name)
        if model.service is not None:
            _free(model.withdraw())
        model.load()


@contextlib.contextmanager
def _naming_model(model: ServedModel) -> Iterator[None]:
    """Adds the model's name to a start-up error."""
    try:
        yield
    except InvalidInputError as error:
        raise InvalidInputError(f"The model {model.name!r} cannot be served. {error}", error.field) from error
    except CheckpointError as error:
        raise CheckpointError(f"The model {model.name!r} cannot be served. {error}") from error


def _go_offline() -> None:
    """From now on, this process and any ranks that it starts read the Hub's cache alone."""
    from huggingface_hub import constants

    os.environ["HF_HUB_OFFLINE"], constants.HF_HUB_OFFLINE = "1", True


def _load_beside_others(model: ServedModel) -> Service:
    with ThreadLimit(1):  # or PyTorch's threads would spin on the cores of the models that are answering
        return model.load()


async def _unload(model: ServedModel, reason: str) -> None:
    model.advance_seed()
    await asyncio.to_thread(_free, model.withdraw())
    logger.info("The model %r was unloaded, as %s.", model.name, reason)


def _free(llm: AsyncLLM) -> None:
    """Stops an idle engine, and returns its memory to the system."""
    llm.shutdown()
    was_frozen = gc.get_freeze_count() > 0  # as the server's start-up objects are, a model's among them
    gc.unfreeze()
    gc.collect()
    if was_frozen:
        gc.freeze()
    release_gpu_memory()
    machine.release_free_memory()
