"""/tokenize and /detokenize."""

from starlette.responses import Response

from spanwise.prompts.parser import TokenizeOptions
from spanwise.server.http.json_writer import array, json_pieces, scalar_items
from spanwise.server.http.responses import PiecesResponse
from spanwise.server.openai.protocol import DetokenizeBody, TokenizeBody
from spanwise.server.openai.request_builder import conversation_of, tokenization_kwargs
from spanwise.server.service import Service
from spanwise.utils import checks, preparation

BYTES_PER_STRING = 200  # for each token that is turned into text


def tokenize(service: Service, response_id: str, body: TokenizeBody) -> Response:
    if (body.prompt is None) == (body.messages is None) or isinstance(body.prompt, dict):
        raise checks.refusal(
            "prompt",
            "The body does not have exactly one prompt",
            "send either prompt, as text or token ids, or messages",
        )
    parser = service.parser
    prompt = body.prompt if body.messages is None else conversation_of(service, body.messages, body)
    ids = parser.read_truncated(prompt, TokenizeOptions.from_options(tokenization_kwargs(body)), max_tokens=0).token_ids
    strings = None
    if body.return_token_strs:
        tokenizer = parser.require_tokenizer("return_token_strs", "leave it out")
        preparation.hold(len(ids) * BYTES_PER_STRING, "return_token_strs")
        strings = array(scalar_items([None if id is None else tokenizer.convert_ids_to_tokens(id) for id in ids]))
    content = {"count": len(ids), "max_model_len": parser.max_model_len, "tokens": array(scalar_items(ids))}
    return PiecesResponse(json_pieces(content | {"token_strs": strings}))


def detokenize(service: Service, response_id: str, body: DetokenizeBody) -> Response:
    tokenizer = service.parser.require_tokenizer("/detokenize", "decode on the client")
    preparation.hold(len(body.tokens) * BYTES_PER_STRING, "tokens")
    text = tokenizer.decode(checks.token_ids("tokens", body.tokens, service.parser.vocab_size))
    return PiecesResponse(json_pieces({"prompt": text}))
