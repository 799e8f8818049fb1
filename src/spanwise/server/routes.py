"""The routes that take a JSON body."""

from collections.abc import Callable
from typing import Any, NamedTuple

from starlette.responses import Response

from spanwise.server.anthropic.body import CountTokensBody, MessagesBody
from spanwise.server.anthropic.reply import MessagesReply, count_tokens
from spanwise.server.openai import chat, completions, generate, models, pooling, schemas, scoring, tokens
from spanwise.server.openai.responses.body import ResponsesBody
from spanwise.server.openai.responses.reply import ResponsesReply
from spanwise.server.service import Service


class Route(NamedTuple):
    schema: type[schemas.Body]
    prepare: Callable[[Service, str, Any], Response]
    """Runs off the event loop, since it tokenises and decodes."""
    summary: str
    id_prefix: str = ""


ROUTES = {
    "/v1/completions": Route(schemas.CompletionBody, completions.complete, "Complete or score prompts", "cmpl-"),
    "/v1/chat/completions": Route(schemas.ChatBody, chat.ChatReply, "Answer a conversation", "chatcmpl-"),
    "/v1/responses": Route(ResponsesBody, ResponsesReply, "The same, in OpenAI's Responses format", "resp_"),
    "/v1/messages": Route(MessagesBody, MessagesReply, "The same, in Anthropic's format", "msg_"),
    "/v1/messages/count_tokens": Route(CountTokensBody, count_tokens, "Count the tokens of such a conversation"),
    "/generate": Route(schemas.GenerateBody, generate.generate, "Complete one prompt, in a plain format"),
    "/tokenize": Route(schemas.TokenizeBody, tokens.tokenize, "Read a prompt or messages as token ids"),
    "/detokenize": Route(schemas.DetokenizeBody, tokens.detokenize, "Turn token ids into text"),
    "/v1/embeddings": Route(schemas.EmbeddingBody, pooling.embed, "Embed inputs", "embd-"),
    "/pooling": Route(schemas.PoolingBody, pooling.pool, "Any pooling task's tensor, or a scene's mask", "pool-"),
    "/classify": Route(schemas.ClassifyBody, pooling.classify, "Classify inputs", "classify-"),
    **dict.fromkeys(("/score", "/v1/score"), Route(schemas.ScoreBody, scoring.score, "Score pairs", "score-")),
    **dict.fromkeys(
        ("/rerank", "/v1/rerank", "/v2/rerank"), Route(schemas.RerankBody, scoring.rerank, "Rank documents", "rerank-")
    ),
    "/v1/load_lora_adapter": Route(schemas.LoadAdapterBody, models.load_adapter, "Serve an adapter, if allowed"),
    "/v1/unload_lora_adapter": Route(schemas.UnloadAdapterBody, models.unload_adapter, "Stop serving one"),
}
