"""Builds the Ray Serve application: a front that reads each request's prefix, and the replicas that answer."""

from __future__ import annotations

import typing
from collections.abc import Mapping
from dataclasses import fields
from types import UnionType
from typing import TYPE_CHECKING, Any

from spanwise.core.errors import InvalidInputError, unsupported
from spanwise.options import EngineArgs
from spanwise.ray.replicas import Replicas
from spanwise.server.options import ServerArgs, keys_in_environment
from spanwise.utils import checks

if TYPE_CHECKING:
    from ray.serve import Application

REFUSED = {
    **dict.fromkeys(
        ("host", "port", "root_path", "ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs"),
        "Ray's proxy takes the connections, so set it in Serve's http_options",
    ),
    **dict.fromkeys(("uvicorn_log_level", "disable_uvicorn_access_log"), "set Serve's logging_config"),
    "allow_runtime_lora_updating": "a request would reach one replica only, so list the adapters in lora_modules",
}
SPARE_REQUESTS = 64
"""Ray lets this many more through than a replica queues, so that a full one answers 503, and /health, itself."""


def build_app(args: Mapping[str, Any]) -> Application:
    """`args` holds `model`, `num_replicas`, `num_cpus`, `num_gpus`, and the options of `spanwise serve`."""
    replicas, server = _read(args)

    from ray import serve
    from ray.serve.config import RequestRouterConfig

    from spanwise.ray.front import Front
    from spanwise.ray.replica import Replica

    router: dict[str, Any] = {"request_router_class": "spanwise.ray.router:PrefixRouter"}
    most = server.max_queued_requests + SPARE_REQUESTS
    engines = serve.deployment(
        Replica,
        num_replicas=replicas.num_replicas,
        ray_actor_options=replicas.resources,
        max_ongoing_requests=most,
        request_router_config=RequestRouterConfig(**router),
        health_check_period_s=2,
        graceful_shutdown_timeout_s=server.shutdown_timeout,
    )
    front = serve.deployment(
        serve.ingress()(Front),
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=most * replicas.num_replicas,
        graceful_shutdown_timeout_s=server.shutdown_timeout,
    )
    application: Application = front.bind(
        engines.bind(replicas, server), server, replicas.engine_args.request_memory_bytes
    )
    return application


def _read(args: Mapping[str, Any]) -> tuple[Replicas, ServerArgs]:
    if not isinstance(args, Mapping):
        raise checks.invalid("args", 'a dictionary of options, with "model"', args)
    server_kinds = typing.get_type_hints(ServerArgs)
    kinds = typing.get_type_hints(Replicas) | typing.get_type_hints(EngineArgs) | server_kinds
    named = {str(name).replace("-", "_"): value for name, value in args.items()}
    options = {name: _typed(name, value, kinds.get(name, str)) for name, value in named.items()}
    for name, remedy in REFUSED.items():
        if name in options:
            raise unsupported(f"Under Ray Serve, {name}", remedy)
    server = {name: value for name, value in options.items() if name in server_kinds}
    if "api_key" not in server:
        server["api_key"] = keys_in_environment()
    shared = {field.name for field in fields(EngineArgs)} - {"logits_processors"}
    engine = {name: value for name, value in options.items() if name in shared or name not in server}
    return Replicas.from_options(engine), ServerArgs(**server)


def _typed(name: str, value: Any, kind: Any) -> Any:
    """`serve run` gives every value as text."""
    import yaml

    if not isinstance(value, str) or str in (typing.get_args(kind) if isinstance(kind, UnionType) else [kind]):
        return value
    if kind == list[str] and not value.startswith("["):
        return [value]
    try:
        return yaml.load(value, yaml.BaseLoader if kind == list[str] else yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise InvalidInputError(f"{name} is not valid YAML or JSON: {' '.join(str(error).split())}", name) from None
