"""Builds the Ray Serve application: a front that routes requests by prefix, and the replicas that answer them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from spanwise.core.errors import InvalidInputError, unsupported
from spanwise.options import EngineArgs
from spanwise.ray.replicas import Replicas
from spanwise.server.options import ServerArgs, keys_in_environment, split_options
from spanwise.utils import checks
from spanwise.utils.declarations import Option, options_of
from spanwise.utils.preparation import DEFAULT_BUDGET_BYTES

if TYPE_CHECKING:
    from ray.serve import Application

SPARE_REQUESTS = 64
"""Requests that Ray admits beyond a replica's queue limit, so that a full replica still answers /health and 503s."""


def build_app(args: Mapping[str, Any]) -> Application:
    """Builds the application from `model`, `num_replicas`, `num_cpus`, `num_gpus` and `spanwise serve`'s options."""
    replicas, server = _read(args)

    from ray import serve
    from ray.serve.config import RequestRouterConfig

    from spanwise.ray.front import Front
    from spanwise.ray.replica import Replica

    router: dict[str, Any] = {"request_router_class": "spanwise.ray.router:PrefixRouter"}
    max_ongoing = server.max_queued_requests + SPARE_REQUESTS
    engines = serve.deployment(
        Replica,
        num_replicas=replicas.num_replicas,
        ray_actor_options=replicas.resources,
        max_ongoing_requests=max_ongoing,
        request_router_config=RequestRouterConfig(**router),
        health_check_period_s=2,
        graceful_shutdown_timeout_s=server.shutdown_timeout,
    )
    front = serve.deployment(
        serve.ingress()(Front),
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=max_ongoing * replicas.num_replicas,
        graceful_shutdown_timeout_s=server.shutdown_timeout,
    )
    memory_bytes = replicas.engine_args.request_memory_bytes or DEFAULT_BUDGET_BYTES  # it holds only bodies
    application: Application = front.bind(engines.bind(replicas, server), server, memory_bytes)
    return application


def _read(args: Mapping[str, Any]) -> tuple[Replicas, ServerArgs]:
    """Validates the application's arguments against the declared options."""
    if not isinstance(args, Mapping):
        raise checks.invalid("args", 'a dictionary of options, with "model"', args)
    declared = {**options_of(Replicas), **options_of(EngineArgs), **options_of(ServerArgs)}
    values = {str(name).replace("-", "_"): value for name, value in args.items()}
    for name in (name for name in declared if name in values):
        if remedy := declared[name].ray_remedy:
            raise unsupported(f"Under Ray Serve, {name}", remedy)
        values[name] = _parsed(declared[name], values[name])
    engine, server = split_options(values)
    if "api_key" not in server:
        server["api_key"] = keys_in_environment()
    return Replicas.from_options(engine), ServerArgs(**server)


def _parsed(option: Option, value: Any) -> Any:
    """Converts text to the option's declared type, since `serve run` gives every value as text."""
    import yaml

    if not isinstance(value, str) or str in option.classes:
        return value
    name, holds_strings = option.name, option.annotation == list[str]
    if holds_strings and not value.startswith("["):
        return [value]
    try:
        return yaml.load(value, yaml.BaseLoader if holds_strings else yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise InvalidInputError(f"{name} is not valid YAML or JSON: {' '.join(str(error).split())}", name) from None
