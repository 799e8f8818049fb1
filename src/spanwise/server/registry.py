"""A server's models, by name, over the state that they share."""

import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence

from spanwise.core.errors import InvalidInputError
from spanwise.engine.turns import Turns
from spanwise.server import metrics
from spanwise.server.abilities import Purpose
from spanwise.server.admission import Admission
from spanwise.server.http.errors import ApiError
from spanwise.server.openai.adapters import ServedAdapters, unknown_model
from spanwise.server.options import ModelOptions
from spanwise.server.processors import ProcessorRegistry
from spanwise.server.residency import Residency
from spanwise.server.served_model import SHUTDOWN_STEP_SECONDS, ServedModel
from spanwise.server.service import Service
from spanwise.utils.budget import Budget


class ModelRegistry:
    """Finds the model that a request is for, and keeps it loaded while the request is open."""

    def __init__(self, options: Sequence[ModelOptions], processors: ProcessorRegistry) -> None:
        self.args = options[0][1]
        """The server-wide options, which are the same for every model."""
        self.admission, self.created = Admission(self.args.max_queued_requests), int(time.time())
        self.models: list[ServedModel] = []
        turns = Turns() if len(options) > 1 else None
        for engine_args, args in options:
            adapters = ServedAdapters(args.served_model_name or [engine_args.model], args.lora_modules, self._is_served)
            self.models.append(ServedModel(engine_args, args, adapters, processors, self.admission, turns))
        counts = Counter(name for model in self.models for name in set(model.adapters.base_names))
        for name in (name for name, count in counts.items() if count > 1):
            message = f"Two models are named {name!r}: list it once, or give each a served-model-name in --config."
            raise InvalidInputError(message, "served_model_name")
        self.residency = Residency(self.models)
        # What belongs to no one model is counted under the first one's name.
        self.models[0].metrics.watch_budget(lambda: self.admission.budget)

    def start(self) -> None:
        self.residency.start()
        self.admission.budget = Budget(max(model.request_memory_bytes for model in self.models))

    def choose(self, name: str | None, purpose: Purpose | None = None) -> ServedModel:
        """The model that has this name or this adapter, or with no name, the first that best suits the purpose.

        With no purpose, there is no safe guess among several models, and one must be named.
        """
        if name:
            if (model := self.named(name)) is None:
                raise unknown_model(name, [model.name for model in self.models])
            return model
        if len(self.models) == 1:
            return self.models[0]
        names = ", ".join(repr(model.name) for model in self.models)
        if purpose is None:
            raise ApiError(400, f"This server has several models: say which in `model`, one of {names}.", "model")
        if (model := self.suited_to(purpose)) is None:
            message = f"None of the models here ({names}) can {purpose.action}: /v1/models lists the tasks of each."
            raise ApiError(400, message, "model")
        return model

    def named(self, name: str) -> ServedModel | None:
        return next((model for model in self.models if model.adapters.serves(name)), None)

    def owner_of(self, adapter: str) -> ServedModel:
        """The model that has this adapter, or else the first, which will say that there is no such adapter."""
        return self.named(adapter) or self.models[0]

    def suited_to(self, purpose: Purpose) -> ServedModel | None:
        return next((model for suits in purpose.preferences for model in self.models if suits(model.abilities)), None)

    @contextlib.asynccontextmanager
    async def using(self, model: ServedModel) -> AsyncIterator[Service]:
        """Loads the model if need be, and keeps it loaded for a `with` block."""
        model.users += 1
        try:
            async with self.admission.until_closed():
                service = await self.residency.service_of(model)
            yield service
        finally:
            model.users, model.last_used = model.users - 1, time.monotonic()

    def check_arrival(self, has_large_body: bool) -> None:
        """Raises a 503 if a request could not run, whichever model its body names."""
        if all(model.health_problem for model in self.models) and (problem := self.health_problem):
            raise ApiError(503, problem)
        self.admission.check_arrival(has_large_body, self.models[0].metrics.rejections)

    @property
    def health_problem(self) -> str | None:
        """What is wrong with each engine that has stopped or is stuck, or None."""
        if len(self.models) == 1:
            return self.models[0].health_problem
        return " ".join(f"{each.name}: {problem}" for each in self.models if (problem := each.health_problem)) or None

    def exposition(self) -> bytes:
        """Every model's metrics, in Prometheus' text format."""
        return metrics.exposition([model.metrics for model in self.models])

    def shutdown(self) -> None:
        """Stops the engines, which fails their open requests."""
        deadline = time.monotonic() + SHUTDOWN_STEP_SECONDS
        for model in self.models:
            if (service := model.service) is not None:
                service.llm.shutdown(max(0.0, deadline - time.monotonic()))

    def _is_served(self, name: str) -> bool:
        return self.named(name) is not None


@contextlib.contextmanager
def start_models(options: Sequence[ModelOptions], processors: ProcessorRegistry) -> Iterator[ModelRegistry]:
    """Loads the models, and shuts their engines down when the `with` block ends."""
    registry = ModelRegistry(options, processors)
    try:
        registry.start()
        yield registry
    finally:
        registry.shutdown()
