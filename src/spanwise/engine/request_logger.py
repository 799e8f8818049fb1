"""Logs requests, for the server and for any other front end."""

from collections.abc import Sequence
from typing import Any

from spanwise.utils import checks
from spanwise.utils.logs import logger

PARAMS_ALLOWANCE = 500  # characters: room for the usual parameters, and not for a list of a million ids


class RequestLogger:
    """Logs one line for each request to the `spanwise` logger. `max_log_len` truncates text and token ids."""

    def __init__(self, max_log_len: int | None = None) -> None:
        self.max_log_len = checks.optional_integer("max_log_len", max_log_len, 0)

    def log_inputs(
        self,
        request_id: str,
        prompt: str | None = None,
        prompt_token_ids: Sequence[int | None] | None = None,
        prompt_embeds: Any = None,
        params: Any = None,
        lora_request: Any = None,
    ) -> None:
        """Logs a request's arrival. `prompt_embeds` is a tensor or a list of them, of which only shapes are logged."""
        tensors = prompt_embeds if isinstance(prompt_embeds, list | tuple) else [prompt_embeds]
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors if tensor is not None) or None
        _log(
            f"Received request {request_id}: prompt: {self._cut(prompt)!r}, "
            f"prompt_token_ids: {self._cut(prompt_token_ids)}, prompt_embeds shape: {shapes}, "
            f"params: {self._cut(str(params), PARAMS_ALLOWANCE)}, lora_request: {lora_request}."
        )

    def log_outputs(
        self, request_id: str, outputs: str, output_token_ids: Sequence[int] | None, finish_reason: str | None = None
    ) -> None:
        _log(
            f"Generated response {request_id}: output: {self._cut(outputs)!r}, "
            f"output_token_ids: {self._cut(output_token_ids)}, finish_reason: {finish_reason}."
        )

    def _cut(self, value: Sequence[Any] | None, allowance: int = 0) -> Sequence[Any] | None:
        return value if value is None or self.max_log_len is None else value[: self.max_log_len + allowance]


def _log(line: str) -> None:
    # Any field may hold a user's text, so line breaks and terminal escape codes are escaped.
    if not line.isprintable():
        line = "".join(character if character.isprintable() else repr(character)[1:-1] for character in line)
    logger.info("%s", line)
