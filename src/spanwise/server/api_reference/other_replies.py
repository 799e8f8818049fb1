"""The replies about tokens, models and the server's state, and the errors."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from spanwise.server.api_reference.generation_replies import Tensor


class TokenizeReply(BaseModel):
    count: int
    """The length of `tokens`."""
    max_model_len: int
    """The most positions that a prompt and its output may have together."""
    tokens: list[int | None]
    """The token ids. An embedding's position is null."""
    token_strs: list[str | None] | None
    """With `return_token_strs`: each token as the vocabulary spells it."""


class DetokenizeReply(BaseModel):
    prompt: str
    """The tokens' text."""


class CountTokensReply(BaseModel):
    input_tokens: int
    """The length of the prompt that /v1/messages would make of this body."""


class UnembedReply(BaseModel):
    logits: Tensor
    """`[..., vocabulary size]`, as nested lists or as base64 of a .npy file."""


class TokenizerInfo(BaseModel):
    """Its other keys are the special tokens, such as `eos_token`."""

    model_config = ConfigDict(extra="allow")

    chat_template: str | None
    """The Jinja source of the chat template."""
    tokenizer_class: str | None
    """The class that Transformers saved the tokenizer from."""


class ModelCard(BaseModel):
    id: str
    """The name to send as `model`."""
    object: Literal["model"]
    """The kind of item."""
    created: int
    """When the server started, as Unix time in seconds."""
    owned_by: str
    """Always "vllm", for clients that look for it."""
    root: str
    """The folder or the Hub repository that it comes from."""
    parent: str | None
    """For an adapter, its base model."""
    max_model_len: int | None
    """The most positions that a prompt and its output may have together."""
    permission: list[str]
    """Always empty."""
    tasks: list[str]
    """What it can do, beginning with what it was made for: "generate", and pooling tasks such as "embed"."""
    inputs: list[str]
    """What it reads, of "text", "image" and "scene"."""
    labels: list[str]
    """The names of what /classify gives probabilities for, in order, if it can classify."""
    num_layers: int
    """How many layers it has, which bounds `hidden_layers`."""
    max_logprobs: int
    """The most alternatives that a request may ask for at a position."""
    logprobs_mode: str
    """What `logprobs` hold: logprobs or logits, raw or processed."""
    loaded: bool
    """Whether it is in memory. If not, its next request loads it."""


class ModelList(BaseModel):
    object: Literal["list"]
    """The kind of reply."""
    data: list[ModelCard]
    """The models and their adapters."""


class LoadReply(BaseModel):
    server_load: int
    """How many requests are arriving or running, however many prompts each has."""


class VersionReply(BaseModel):
    version: str
    """The version of Spanwise."""


class LoadWeightsReply(BaseModel):
    loaded: list[str]
    """The names of the tensors that were replaced."""


class IsSleepingReply(BaseModel):
    is_sleeping: bool
    """True from /sleep until all has been woken."""


class IsPausedReply(BaseModel):
    is_paused: bool
    """True from /pause until /resume."""


class StatusReply(BaseModel):
    status: Literal["paused", "resumed"]
    """What was done."""


class ResetReply(BaseModel):
    success: bool
    """Always true."""


class ErrorDetails(BaseModel):
    message: str
    """What is wrong, and what to do."""
    type: str
    """The kind of error, such as "BadRequestError"."""
    param: str | None
    """The field that is at fault."""
    code: int
    """The HTTP status."""


class ErrorReply(BaseModel):
    error: ErrorDetails
    """The error, in OpenAI's format."""


class MessagesErrorReply(BaseModel):
    type: Literal["error"]
    """The kind of reply."""
    error: dict[str, str]
    """The error's `type` and `message`, in Anthropic's format."""
