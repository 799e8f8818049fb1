"""/tokenize and /detokenize."""

from starlette.responses import Response

from spanwise.core import checks
from spanwise.core.errors import InvalidInputError
from spanwise.prompts.parser import Reading
from spanwise.server.errors import json_response
from spanwise.server.schemas import DetokenizeBody, TokenizeBody
from spanwise.server.service import Service, reading


def tokenize(service: Service, reply_id: str, body: TokenizeBody) -> Response:
    if (body.prompt is None) == (body.messages is None) or isinstance(body.prompt, dict):
        raise InvalidInputError("Send either a prompt, as text or token ids, or messages.", "prompt")
    parser = service.parser
    prompt = body.prompt if body.messages is None else service.conversation(body.messages, body)
    ids = parser.read_truncated(prompt, Reading.from_options(reading(body)), max_tokens=0).token_ids
    strings = None
    if body.return_token_strs:
        tokenizer = parser.require_tokenizer("return_token_strs", "leave it out")
        strings = [None if token is None else tokenizer.convert_ids_to_tokens(token) for token in ids]
    return json_response(
        {"count": len(ids), "max_model_len": parser.max_model_len, "tokens": ids, "token_strs": strings}
    )


def detokenize(service: Service, reply_id: str, body: DetokenizeBody) -> Response:
    tokenizer = service.parser.require_tokenizer("/detokenize", "decode on the client")
    return json_response(
        {"prompt": tokenizer.decode(checks.token_ids("tokens", body.tokens, service.parser.vocab_size))}
    )
