"""/v1/models, /tokenizer_info, and the routes that load and unload LoRA adapters."""

from fastapi import FastAPI, Request, Response
from starlette.responses import PlainTextResponse

from spanwise.prompts.chat.template import chosen_source
from spanwise.server.http.errors import ApiError, json_response
from spanwise.server.http.json_writer import Json
from spanwise.server.openai.protocol import LoadAdapterBody, UnloadAdapterBody
from spanwise.server.purposes import TOKENIZING
from spanwise.server.registry import ModelRegistry
from spanwise.server.served_model import ServedModel
from spanwise.server.service import Service


def add_routes(app: FastAPI, registry: ModelRegistry) -> None:
    @app.get("/v1/models", summary="The names that the models and their adapters are served under")
    async def models() -> Response:
        cards = [_card(model, name, registry.created) for model in registry.models for name in model.names]
        return json_response({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}", summary="One served model or adapter")
    async def model(name: str) -> Response:
        name = name or registry.models[0].name
        return json_response(_card(registry.choose(name), name, registry.created))

    if registry.args.enable_tokenizer_info_endpoint:

        @app.get("/tokenizer_info", summary="The tokenizer's special tokens and chat template")
        async def tokenizer_info(request: Request) -> Response:
            async with registry.using(registry.choose(request.query_params.get("model"), TOKENIZING)) as service:
                tokenizer = service.parser.require_tokenizer("/tokenizer_info", "load a tokenizer on the client")
            template = chosen_source(tokenizer.chat_template, None, with_tools=False) or None
            return json_response(
                tokenizer.special_tokens_map | {"chat_template": template, "tokenizer_class": tokenizer.saved_class}
            )


def load_adapter(service: Service, response_id: str, body: LoadAdapterBody) -> Response:
    _check_allowed(service)
    service.adapters.load(body.lora_name, body.lora_path, body.load_inplace)
    return PlainTextResponse(f"Success: the adapter {body.lora_name!r} was loaded successfully.")


def unload_adapter(service: Service | ServedModel, response_id: str, body: UnloadAdapterBody) -> Response:
    _check_allowed(service)
    service.adapters.unload(body.lora_name)
    return PlainTextResponse(f"Success: the adapter {body.lora_name!r} was unloaded successfully.")


def _check_allowed(service: Service | ServedModel) -> None:
    if not service.args.allow_runtime_lora_updating:
        raise ApiError(404, "Adapters can change only on a server started with --allow-runtime-lora-updating.")


def _card(model: ServedModel, name: str, created: int) -> Json:
    adapter, abilities = model.adapters.find(name), model.adapters.abilities.get(name, model.abilities)
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "vllm",
        "root": adapter.lora_path if adapter else model.engine_args.model,
        "parent": model.name if adapter else None,
        "max_model_len": model.abilities.max_model_len,  # which may have shrunk since the adapter was read
        "permission": [],
        "tasks": abilities.tasks,
        "inputs": abilities.inputs,
        "labels": abilities.labels,
        "num_layers": abilities.num_layers,
        "max_logprobs": abilities.max_logprobs,
        "logprobs_mode": model.engine_args.logprobs_mode,
        "loaded": model.service is not None,
    }
