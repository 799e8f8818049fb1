"""The grammars that make a model call tools, or keep its calls well-formed."""

import json
from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.prompts.tokenizers.tokenizer import Tokenizer
from spanwise.replies.formats import CallFormat
from spanwise.server.openai.constraints import Constraint
from spanwise.server.openai.tools import Offer
from spanwise.structured_outputs import JSON_WHITESPACE, check_constants, json_copy

Schema = dict[str, Any]
OPENS_AN_OBJECT = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}


def named_call(offer: Offer, name: str) -> Constraint:
    return Constraint("tools", {"json": _arguments(offer.schemas[name])})


def required_calls(offer: Offer) -> Constraint:
    return Constraint("tools", {"json": _array(_call(offer, "arguments"), offer.parallel)})


def optional_calls(
    offer: Offer, form: CallFormat, answer: Constraint | None, tokenizer: Tokenizer
) -> Constraint | None:
    """Calls in the model's own format, or an answer. None where neither is constrained."""
    if answer is None and not offer.strict:
        return None
    call = _call(offer, form.arguments_key, only_strict=True)
    spelled, token = _spellings(form.markers[0], tokenizer)
    closing = f"({' | '.join(filter(None, _spellings(form.closing, tokenizer)))})" if form.closing else ""
    more = "(GAP? opening body)*" if offer.parallel and not form.in_array else ""
    calls = _json("tools", _array(call, offer.parallel) if form.in_array else call)
    rules = [
        f"opening: {' | '.join(filter(None, (spelled, token)))}" + ("" if form.needs_opening else ' | ";"'),
        f"calls: body {more} GAP?",
        f"body: GAP? {calls} {closing and 'GAP? ' + closing}",
        r"GAP: /[ \n]{1,2}/",
    ]
    opening = "opening" if form.needs_opening else "opening?"
    if answer is not None:
        start = f"GAP? ({_json(answer.field, _answer_schema(answer))} | {opening} calls)"
    elif form.needs_opening:
        start = "TEXT | lead calls" + (token and f" | TEXT {token} calls")
        rules += ["TEXT: /(?s:.*)/", f"lead[lazy]: TEXT {spelled}"]
    else:
        start = rf"{opening} calls | /[ \n]{{0,2}}[^{{\[\s](?s:.*)/"
    return Constraint(answer.field if answer else "tools", {"grammar": "\n".join([f"start: {start}", *rules])})


def _answer_schema(answer: Constraint) -> Schema:
    match {name: value for name, value in answer.options.items() if value is not False}:
        case {"json": given, **others} if not others and isinstance(schema := json_copy(answer.field, given), dict):
            return schema
        case {"json_object": True, **others} if not others:
            return {"type": "object"}
    message = f'{answer.field} would leave no way to call a tool: send plain JSON, or tool_choice "none".'
    raise InvalidInputError(message, answer.field)


def _arguments(schema: Schema) -> Schema:
    """A tool gets only the parameters that it lists, unless it asks for more."""
    listed, required = schema.get("properties"), schema.get("required", [])
    is_complete = isinstance(listed, dict) and isinstance(required, list) and set(map(str, required)) <= listed.keys()
    closed = {"additionalProperties": False} if is_complete and not OPENS_AN_OBJECT & schema.keys() else {}
    return {"type": "object", **schema, **closed}


def _call(offer: Offer, key: str, only_strict: bool = False) -> Schema:
    def of(index: int, name: str) -> Schema:
        # With an $id of its own, a tool's schema stays the root that its references start from.
        own = {"$id": f"https://tools.invalid/{index}", **_arguments(offer.schemas[name])}
        own.pop("$schema", None)  # the oldest drafts know no $id
        properties = {
            "name": {"const": name},
            key: own if name in offer.strict or not only_strict else {"type": "object"},
        }
        return {"type": "object", "properties": properties, "required": ["name", key], "additionalProperties": False}

    return {"anyOf": [of(index, name) for index, name in enumerate(offer.schemas)]}


def _array(call: Schema, parallel: bool) -> Schema:
    return {"type": "array", "items": call, "minItems": 1} | ({} if parallel else {"maxItems": 1})


def _json(field: str, schema: Schema) -> str:
    check_constants(field, schema)
    return "%json " + json.dumps(schema | {"x-guidance": {"whitespace_pattern": JSON_WHITESPACE}})


def _spellings(marker: str, tokenizer: Tokenizer) -> tuple[str, str]:
    """As text, and as a token of its own if it has one."""
    token = tokenizer.convert_tokens_to_ids(marker)
    return json.dumps(marker), "" if token in (None, tokenizer.unk_token_id) else f"<[{token}]>"
