"""One of a server's models, with what it keeps while it is not loaded."""

import time
from dataclasses import replace
from typing import cast

from spanwise.async_llm import AsyncLLM
from spanwise.cache.sharing import Footprint
from spanwise.engine.request_logger import RequestLogger
from spanwise.engine.turns import Turns
from spanwise.options import EngineArgs
from spanwise.server.abilities import Abilities
from spanwise.server.admission import Admission
from spanwise.server.metrics import PrometheusStatLogger
from spanwise.server.openai.adapters import ServedAdapters
from spanwise.server.options import ServerArgs
from spanwise.server.processors import ProcessorRegistry
from spanwise.server.service import Service

SHUTDOWN_STEP_SECONDS = 1  # how long a shutdown waits for the current step


class ServedModel:
    """A model of the server, loaded or not. Its names, adapters and metrics outlast its engine."""

    # Every model is loaded at start-up, so these are always known.
    abilities: Abilities
    footprint: Footprint
    request_memory_bytes: int

    def __init__(
        self,
        engine_args: EngineArgs,
        args: ServerArgs,
        adapters: ServedAdapters,
        processors: ProcessorRegistry,
        admission: Admission,
        turns: Turns | None,
    ) -> None:
        self.engine_args, self.args, self.adapters, self.name = engine_args, args, adapters, adapters.base_names[0]
        self.metrics = PrometheusStatLogger(self.name)
        self.service: Service | None = None
        """None while the model is not loaded."""
        self.users, self.last_used = 0, time.monotonic()
        """How many requests are using it or waiting for it, and when the last one ended."""
        self._processors, self._admission, self._turns = processors, admission, turns

    @property
    def names(self) -> list[str]:
        """The model's own names, and then its adapters'."""
        return [*self.adapters.base_names, *self.adapters.named]

    @property
    def llm(self) -> AsyncLLM:
        """The engine of a model that is known to be loaded."""
        return cast(Service, self.service).llm

    @property
    def may_unload(self) -> bool:
        """Whether the model's options allow unloading, and unloading it now would lose nothing."""
        is_allowed = self.args.load_on_demand or self.args.unload_after_idle is not None
        return is_allowed and not self.users and self.service is not None and self.service.llm.is_replaceable

    @property
    def health_problem(self) -> str | None:
        return None if (service := self.service) is None else service.llm.health_problem

    def load(self) -> Service:
        request_logger = RequestLogger(self.args.max_log_len) if self.args.enable_log_requests else None
        llm = AsyncLLM(self.engine_args, request_logger=request_logger, turns=self._turns)
        try:
            service = Service(llm, self.args, self._processors, self.adapters, self._admission, self.metrics)
            self.adapters.attach(processor := llm.input_processor)
        except BaseException:
            self.adapters.detach()
            llm.shutdown(SHUTDOWN_STEP_SECONDS)
            raise
        self.abilities, self.footprint = Abilities.of(processor, processor.pooler), llm.footprint
        self.request_memory_bytes = processor.request_memory_bytes
        self.metrics.attach(llm)
        self.service, self.last_used = service, time.monotonic()
        return service

    def withdraw(self) -> AsyncLLM:
        """Marks the model as not loaded, at once, and returns its engine for the caller to shut down."""
        llm, self.service = self.llm, None
        self.adapters.detach()
        self.metrics.detach()
        return llm

    def advance_seed(self) -> None:
        """Changes the seed for the next load, or the new engine would repeat this one's samples."""
        if (seed := self.engine_args.seed) is not None:
            self.engine_args = replace(self.engine_args, seed=(seed + 1) % 2**64)
