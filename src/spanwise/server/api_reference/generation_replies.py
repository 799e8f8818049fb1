"""The replies of the routes that generate. They only describe: the routes write their JSON themselves, in pieces."""

from typing import Any, Literal

from pydantic import BaseModel

Tensor = list[Any] | str


class Reply(BaseModel):
    id: str
    """The response's id, which ends in the request's `request_id` if it had one."""
    model: str
    """The model or adapter that answered."""


class DatedReply(Reply):
    created: int
    """The Unix time, in seconds."""


class Usage(BaseModel):
    prompt_tokens: int
    """The positions of all the prompts, those of images and embeddings included."""
    completion_tokens: int
    """The tokens that were generated."""
    total_tokens: int
    """The sum of both."""
    prompt_tokens_details: dict[str, int] | None = None
    """With `--enable-prompt-tokens-details`: `cached_tokens`, which came from the prefix cache."""


class RankedLogprob(BaseModel):
    logprob: float
    """The natural logarithm of the token's probability, or -9999 if it is lower."""
    rank: int | None
    """1 for the likeliest token."""
    decoded_token: str | None
    """The token's text."""


Positions = list[dict[str, RankedLogprob] | None]


class PromptFields(BaseModel):
    prompt_logprobs: Positions | None = None
    """For each position of the prompt, its own token and the likeliest ones, by id. The first position is null."""
    prompt_token_ids: list[int | None] | None = None
    """With `return_token_ids`: the prompt's tokens. An embedding's position is null."""


class Choice(PromptFields):
    index: int
    """Its prompt's index times `n`, plus the number of the sample."""
    finish_reason: str
    """Why it ended: "stop", "length", "abort" or, in a chat, "tool_calls"."""
    stop_reason: int | str | None
    """The stop string or stop token that ended it. It is null after an end-of-sequence token."""
    token_ids: list[int] | None = None
    """With `return_token_ids`: the generated tokens."""
    hidden_states: Tensor | None = None
    """If asked for: nested lists, or base64 of a .npy file."""
    attentions: Tensor | None = None
    """With `attention_layers`: `[layers, heads, rows, positions]`, encoded as `hidden_states` are."""


class ChoicesReply(DatedReply):
    usage: Usage
    """How many tokens were read and generated."""
    metrics: dict[str, float] | None = None
    """With `--enable-per-request-metrics` and one choice: its timings."""


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    """Each token's text."""
    token_logprobs: list[float | None]
    """Each token's logprob. That of an echoed prompt's first token is null."""
    top_logprobs: list[dict[str, float] | None]
    """For each token, its own logprob and those of the likeliest tokens, by their text."""
    text_offset: list[int]
    """Where each token starts in `text`."""


class CompletionChoice(Choice):
    text: str
    """The output, after the prompt if `echo` is set."""
    logprobs: CompletionLogprobs | None
    """Null unless asked for."""


class CompletionReply(ChoicesReply):
    object: Literal["text_completion"]
    """The kind of reply."""
    choices: list[CompletionChoice]
    """`n` outputs for each prompt."""


class ToolCall(BaseModel):
    id: str
    """To send back as `tool_call_id`, with the tool's result."""
    type: Literal["function", "custom"]
    """Which of the next two fields it has."""
    function: dict[str, str] | None = None
    """The function's `name`, and its `arguments` as JSON text."""
    custom: dict[str, str] | None = None
    """The custom tool's `name`, and its `input`."""


class ChatMessage(BaseModel):
    role: str
    """Usually "assistant"."""
    content: str | None
    """The answer. It is null if the reply has only tool calls."""
    reasoning: str | None
    """What the model thought before it answered."""
    tool_calls: list[ToolCall] | None
    """The tools that the client should run."""


class TokenLogprob(BaseModel):
    token: str
    """The token's text."""
    logprob: float
    """The natural logarithm of its probability, or -9999 if it is lower."""
    bytes: list[int] | None
    """Its UTF-8 bytes, which may be only part of a character."""


class GeneratedLogprob(TokenLogprob):
    top_logprobs: list[TokenLogprob]
    """The generated token, and then the likeliest others."""


class ChatLogprobs(BaseModel):
    content: list[GeneratedLogprob]
    """One item for each generated token."""


class ChatChoice(Choice):
    message: ChatMessage
    """The model's reply."""
    logprobs: ChatLogprobs | None
    """Null unless asked for."""


class ChatReply(ChoicesReply, PromptFields):
    """The fields of the prompt are at the top for one conversation, and in each choice for a batch."""

    object: Literal["chat.completion"]
    """The kind of reply."""
    choices: list[ChatChoice]
    """`n` replies, or one for each conversation of a batch."""


class GenerateReply(BaseModel):
    """Each list but `prompt_logprobs` has an item for each of the `n` outputs."""

    text: list[str]
    """The prompt, followed by the output."""
    token_ids: list[list[int]] | None = None
    """With `return_token_ids`: the generated tokens."""
    logprobs: list[Positions] | None = None
    """If asked for: at each position of the output, its own token and the likeliest ones, by id."""
    prompt_logprobs: Positions | None = None
    """If asked for: the same for the prompt, whose first position is null."""
    hidden_states: list[Tensor] | None = None
    """If asked for: nested lists, or base64 of a .npy file."""
    attentions: list[Tensor] | None = None
    """With `attention_layers`: the attention probabilities, encoded as `hidden_states` are."""


class ResponsesUsage(BaseModel):
    input_tokens: int
    """The positions of the prompt."""
    input_tokens_details: dict[str, int]
    """`cached_tokens` came from the prefix cache. It is 0 without `--enable-prompt-tokens-details`."""
    output_tokens: int
    """The tokens that were generated."""
    output_tokens_details: dict[str, int]
    """`reasoning_tokens` of them were reasoning."""
    total_tokens: int
    """The sum of the input and the output."""


class ResponsesReply(Reply):
    object: Literal["response"]
    """The kind of reply."""
    created_at: int
    """The Unix time, in seconds."""
    status: Literal["completed", "incomplete"]
    """Whether the model finished, or was cut off."""
    incomplete_details: dict[str, str] | None
    """If it was cut off, the `reason`."""
    output: list[dict[str, Any]]
    """Items whose `type` is "reasoning", "message" or that of a tool call. A message's text is in its `content`."""
    usage: ResponsesUsage
    """How many tokens were read and generated."""
    error: None
    """Only a stream that fails has one."""
    store: Literal[False]
    """Nothing is stored."""
    temperature: float
    """The value that was used."""
    top_p: float
    """The value that was used."""
    instructions: str | None
    """As in the request."""
    max_output_tokens: int | None
    """As in the request."""
    metadata: dict[str, Any]
    """As in the request."""
    parallel_tool_calls: bool
    """As in the request."""
    reasoning: dict[str, Any]
    """The request's `effort`."""
    text: dict[str, Any]
    """The request's `format`."""
    tool_choice: str | dict[str, Any]
    """As in the request."""
    tools: list[dict[str, Any]]
    """As in the request."""
    truncation: str
    """As in the request."""


class MessagesUsage(BaseModel):
    input_tokens: int
    """The positions of the prompt, less `cache_read_input_tokens`."""
    cache_read_input_tokens: int
    """Those that came from the prefix cache. It is 0 without `--enable-prompt-tokens-details`."""
    cache_creation_input_tokens: int
    """Always 0."""
    output_tokens: int
    """The tokens that were generated."""


class MessagesReply(Reply):
    type: Literal["message"]
    """The kind of reply."""
    role: Literal["assistant"]
    """Whose message it is."""
    content: list[dict[str, Any]]
    """Blocks whose `type` is "thinking", "text" or "tool_use"."""
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
    """Why it ended."""
    stop_sequence: str | None
    """The stop sequence that ended it."""
    usage: MessagesUsage
    """How many tokens were read and generated."""
