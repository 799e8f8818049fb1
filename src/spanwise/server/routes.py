"""The table of POST routes, which the HTTP server and batch files share."""

from collections.abc import Callable
from typing import Any, NamedTuple

from starlette.responses import Response

from spanwise.server.anthropic.protocol import CountTokensBody, MessagesBody
from spanwise.server.anthropic.serving_messages import MessagesResponse, count_tokens
from spanwise.server.openai import pooling_protocol, protocol
from spanwise.server.openai.responses.protocol import ResponsesBody
from spanwise.server.openai.responses.serving_responses import ResponsesResponse
from spanwise.server.openai.serving_chat import ChatCompletionResponse, chat_batch
from spanwise.server.openai.serving_cohere import CohereEmbedResponse
from spanwise.server.openai.serving_completion import complete
from spanwise.server.openai.serving_embeddings import embed
from spanwise.server.openai.serving_generate import generate
from spanwise.server.openai.serving_label_scores import LabelScoresResponse
from spanwise.server.openai.serving_models import load_adapter, unload_adapter
from spanwise.server.openai.serving_pooling import classify, pool
from spanwise.server.openai.serving_score import rerank, score
from spanwise.server.openai.serving_tokenization import detokenize, tokenize
from spanwise.server.openai.serving_unembed import unembed
from spanwise.server.service import Service


class Route(NamedTuple):
    schema: type[protocol.Body]
    prepare: Callable[[Service, str, Any], Response]
    """Takes the service, the response's id and the body. It tokenises and decodes, so it runs off the event loop."""
    summary: str
    id_prefix: str = ""
    model_header: str | None = None
    """A header that names the model, in place of the body's field."""


ROUTES = {
    "/v1/completions": Route(protocol.CompletionBody, complete, "Complete or score prompts", "cmpl-"),
    "/v1/chat/completions": Route(protocol.ChatBody, ChatCompletionResponse, "Answer a conversation", "chatcmpl-"),
    "/v1/chat/completions/batch": Route(protocol.ChatBatchBody, chat_batch, "Answer conversations", "chatcmpl-"),
    "/v1/responses": Route(ResponsesBody, ResponsesResponse, "Chat in OpenAI's Responses format", "resp_"),
    "/v1/messages": Route(MessagesBody, MessagesResponse, "Chat in Anthropic's Messages format", "msg_"),
    "/v1/messages/count_tokens": Route(CountTokensBody, count_tokens, "Count the tokens of a Messages conversation"),
    "/generate": Route(protocol.GenerateBody, generate, "Complete one prompt, in a plain format"),
    "/generative_scoring": Route(
        protocol.LabelScoresBody, LabelScoresResponse, "Score items by a label's probability", "generative-scoring-"
    ),
    "/tokenize": Route(protocol.TokenizeBody, tokenize, "Turn a prompt or messages into token ids"),
    "/detokenize": Route(protocol.DetokenizeBody, detokenize, "Turn token ids into text"),
    "/unembed": Route(protocol.UnembedBody, unembed, "Turn hidden states into logits"),
    "/v1/embeddings": Route(pooling_protocol.EmbeddingBody, embed, "Embed inputs", "embd-"),
    "/v2/embed": Route(pooling_protocol.CohereEmbedBody, CohereEmbedResponse, "Embed in Cohere's format", "embd-"),
    "/pooling": Route(pooling_protocol.PoolingBody, pool, "Run any pooling task, or segment a scene", "pool-"),
    "/classify": Route(pooling_protocol.ClassifyBody, classify, "Classify inputs", "classify-"),
    **dict.fromkeys(("/score", "/v1/score"), Route(pooling_protocol.ScoreBody, score, "Score pairs", "score-")),
    **dict.fromkeys(
        ("/rerank", "/v1/rerank", "/v2/rerank"), Route(pooling_protocol.RerankBody, rerank, "Rank documents", "rerank-")
    ),
    "/v1/load_lora_adapter": Route(protocol.LoadAdapterBody, load_adapter, "Serve an adapter, if allowed"),
    "/v1/unload_lora_adapter": Route(protocol.UnloadAdapterBody, unload_adapter, "Stop serving an adapter"),
}
