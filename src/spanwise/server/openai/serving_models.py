"""/v1/models, /tokenizer_info, and the routes that load and unload LoRA adapters."""

from fastapi import FastAPI, Response
from starlette.responses import PlainTextResponse

from spanwise.prompts.chat.template import chosen_source
from spanwise.server.abilities import Abilities
from spanwise.server.http.errors import ApiError, json_response
from spanwise.server.http.json_writer import Json
from spanwise.server.openai.protocol import LoadAdapterBody, UnloadAdapterBody
from spanwise.server.service import Service


def add_routes(app: FastAPI, service: Service) -> None:
    @app.get("/v1/models", summary="The names that the model and its adapters are served under")
    async def models() -> Response:
        cards = [_card(service, name) for name in [*service.names, *service.adapters.named]]
        return json_response({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}", summary="One served model or adapter")
    async def model(name: str) -> Response:
        return json_response(_card(service, name or service.names[0]))

    if service.args.enable_tokenizer_info_endpoint:

        @app.get("/tokenizer_info", summary="The tokenizer's special tokens and chat template")
        async def tokenizer_info() -> Response:
            tokenizer = service.parser.require_tokenizer("/tokenizer_info", "load a tokenizer on the client")
            template = chosen_source(tokenizer.chat_template, None, with_tools=False) or None
            return json_response(
                tokenizer.special_tokens_map | {"chat_template": template, "tokenizer_class": tokenizer.saved_class}
            )


def load_adapter(service: Service, response_id: str, body: LoadAdapterBody) -> Response:
    _check_allowed(service)
    service.adapters.load(body.lora_name, body.lora_path, body.load_inplace)
    return PlainTextResponse(f"Success: the adapter {body.lora_name!r} was loaded successfully.")


def unload_adapter(service: Service, response_id: str, body: UnloadAdapterBody) -> Response:
    _check_allowed(service)
    service.adapters.unload(body.lora_name)
    return PlainTextResponse(f"Success: the adapter {body.lora_name!r} was unloaded successfully.")


def _check_allowed(service: Service) -> None:
    if not service.args.allow_runtime_lora_updating:
        raise ApiError(404, "Adapters can change only on a server started with --allow-runtime-lora-updating.")


def _card(service: Service, name: str) -> Json:
    adapter, engine_args = service.adapters.find(name), service.llm.engine_args
    abilities = Abilities.of(service.input_processor, service.input_processor.pooler)
    return {
        "id": name,
        "object": "model",
        "created": service.created,
        "owned_by": "vllm",
        "root": adapter.lora_path if adapter else service.parser.model,
        "parent": service.names[0] if adapter else None,
        "max_model_len": service.parser.max_model_len,
        "permission": [],
        "tasks": abilities.tasks,
        "inputs": abilities.inputs,
        "max_logprobs": service.input_processor.max_logprobs,
        "logprobs_mode": engine_args.logprobs_mode,
        "loaded": True,
    }
