"""Turns the fields of a pooling route's body into prompts, and into the options for tokenising them."""

from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.prompts.batches import naming_item
from spanwise.prompts.media.wire import decode_tensor, split_tensors
from spanwise.prompts.parser import split_prompts
from spanwise.server.http import limits
from spanwise.server.http.json_writer import Json
from spanwise.server.openai.pooling_protocol import ClassifyBody, PoolingFields
from spanwise.server.openai.protocol import TemplateFields
from spanwise.server.openai.request_builder import conversation_of, tokenization_kwargs
from spanwise.server.service import Service
from spanwise.utils import checks

SIDES = {"START": "left", "END": "right"}
FOREIGN_IDS = "Ids must be this model's own: from LangChain, pass check_embedding_ctx_length=False to send text."


def tokenization_of(service: Service, body: PoolingFields) -> dict[str, Any]:
    """The body's `tokenization_kwargs`, with what Cohere's and Jina's `truncate` or the server's default adds."""
    options = tokenization_kwargs(body)
    truncates = service.args.truncate_pooling_inputs if body.truncate is None else body.truncate not in (False, "NONE")
    if truncates and body.truncate_prompt_tokens is None:
        options["truncate_prompt_tokens"] = -1
    options["truncation_side"] = body.truncation_side or SIDES.get(str(body.truncate))
    return options


def inputs_of(service: Service, body: ClassifyBody) -> list[Json]:
    """Lists a body's prompts, with those in `prompt_embeds` first. An empty input beside embeddings is ignored."""
    if body.messages is not None:
        if body.input or body.prompt_embeds:
            raise checks.refusal(
                "input", "The body has messages as well as input or prompt_embeds", "send only one kind"
            )
        conversation = conversation_of(service, body.messages, body, add_generation_prompt=False)
        return [{"prompt": conversation, "cache_salt": body.cache_salt}]
    if given := [name for name in TemplateFields.model_fields if getattr(body, name)]:
        raise checks.refusal(
            given[0], f"{given[0]} applies only to messages", "leave it out, or send messages in place of input"
        )
    tensors = [] if body.prompt_embeds is None else split_tensors(body.prompt_embeds)
    others = [] if body.input is None or (tensors and body.input in ("", [""])) else items_of("input", body.input)
    return prompts_of(service, body, "input", "Input", [{"prompt_embeds": tensor} for tensor in tensors] + others)


def items_of(field: str, value: Any) -> list[Any]:
    if not isinstance(value, str | list | dict):
        raise checks.invalid(field, "a string, strings, token ids or lists of token ids", value)
    return split_prompts(value)


def prompts_of(service: Service, body: PoolingFields, field: str, kind: str, items: list[Any]) -> list[Json]:
    """Makes a prompt of each of a field's items. An error calls an item by its `kind` and its index."""
    if not 1 <= len(items) <= limits.MAX_POOLED_PROMPTS:
        message = f"{field} holds {len(items)} prompts: send from 1 to {limits.MAX_POOLED_PROMPTS}."
        raise InvalidInputError(message, field)
    prompts = []
    for index, item in enumerate(items):
        with naming_item(f"{kind} {index}", len(items)):
            prompts.append(_prompt(service, field, item) | {"cache_salt": body.cache_salt})
    return prompts


def _prompt(service: Service, field: str, item: Any) -> Json:
    if isinstance(item, list):
        vocab_size = service.parser.vocab_size if service.input_processor.pooler.model.reads_text else None
        try:
            return {"prompt_token_ids": checks.token_ids(field, item, vocab_size)}
        except checks.OutOfVocabularyError as error:
            raise InvalidInputError(f"{error} {FOREIGN_IDS}", field) from None
    if isinstance(item, dict) and (item.keys() & {"image", "content"} or item.keys() >= {"text", "prompt_embeds"}):
        raise checks.refusal(
            field,
            f"An item of {field} has the keys {checks.shown(sorted(item))}",
            "give each item only text, token ids or prompt_embeds",
        )
    if isinstance(item, dict) and "prompt_embeds" in item:
        return {"prompt_embeds": decode_tensor("prompt_embeds", item["prompt_embeds"])}
    return {"prompt": checks.text(field, item.get("text") if isinstance(item, dict) else item)}
