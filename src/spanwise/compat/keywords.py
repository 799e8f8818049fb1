"""The keywords that vLLM's methods and classes take, or once took, and that Spanwise's do not declare."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from spanwise.core.errors import InvalidInputError, unsupported

F = TypeVar("F", bound=Callable[..., Any])


class Keywords(NamedTuple):
    """What becomes of the keywords of one method or class: they are ignored, refused or renamed."""

    no_effect: tuple[str, ...] = ()
    refused: dict[str, str] = {}  # noqa: RUF012
    """What to do instead of each. A value of None, or the one in `_HARMLESS`, is accepted."""
    renamed: dict[str, str] = {}  # noqa: RUF012


_OLDER_REQUESTS = {
    "guided_options_request": "set structured_outputs in SamplingParams",
    "prompt_adapter_request": "pass the adapter as a lora_request",
}
_ROUTING = {
    "data_parallel_rank": "there is one engine, so leave it out",
    "kv_hints": "each engine keeps its cache to itself, so leave it out",
    **dict.fromkeys(("reasoning_ended", "reasoning_parser_kwargs"), "set `after` in structured_outputs"),
}
_LOGGERS = {"stat_loggers": "call set_stat_logger on an AsyncLLM, or get_metrics on an LLM"}
_POOLING = {
    **dict.fromkeys(("normalize", "softmax", "activation"), "set use_activation"),
    **dict.fromkeys(("step_tag_id", "returned_token_ids"), "run token_classify, and pick rows and columns from that"),
}
KEYWORDS = {
    "LLM.generate": Keywords(refused=_OLDER_REQUESTS),
    "LLM.score": Keywords(renamed={"text_1": "data_1", "text_2": "data_2"}),
    "AsyncLLM.from_engine_args": Keywords(refused=_LOGGERS),
    "AsyncLLM.generate": Keywords(("prompt_text", "session_id"), _OLDER_REQUESTS | _ROUTING, {"inputs": "prompt"}),
    "AsyncLLM.encode": Keywords(refused=_ROUTING),
    "AsyncLLM.abort": Keywords(("internal",)),
    "LLMEngine.from_engine_args": Keywords(("enable_multiprocessing",), _LOGGERS),
    "LLMEngine.add_request": Keywords(("prompt_text", "session_id"), _OLDER_REQUESTS | _ROUTING, {"inputs": "prompt"}),
    "LLMEngine.abort_request": Keywords(("internal",), renamed={"request_id": "request_ids"}),
    "LoRARequest": Keywords(
        ("base_model_name", "load_inplace", "is_3d_lora_weight"), renamed={"lora_local_path": "lora_path"}
    ),
    "BeamSearchParams": Keywords(refused={"watermarking": "use a logits processor"}),
    "PoolingParams": Keywords(
        ("requires_token_ids", "output_kind"), _POOLING | {"late_interaction_params": "call score"}
    ),
    "PoolerConfig": Keywords(
        ("enable_flash_late_interaction",),
        {
            **_POOLING,
            "dimensions": "set it in PoolingParams",
            **dict.fromkeys(("enable_chunked_processing", "max_embed_len"), "only a server embeds texts in chunks"),
            **dict.fromkeys(("logit_mean", "logit_sigma"), "pass use_activation=False, and rescale the logits"),
        },
    ),
}
_HARMLESS: dict[str, Any] = {"data_parallel_rank": 0, "enable_chunked_processing": False, "stat_loggers": []}


def takes_vllm_keywords(target: F) -> F:
    """Decorates a method or a class that is in `KEYWORDS`."""
    rules, function = KEYWORDS[target.__qualname__], target.__init__ if isinstance(target, type) else target  # type: ignore[misc]

    @functools.wraps(function)
    def call(*arguments: Any, **given: Any) -> Any:
        return function(*arguments, **own_keywords(rules, given))

    @functools.wraps(function)
    async def await_call(*arguments: Any, **given: Any) -> Any:
        return await call(*arguments, **given)

    if isinstance(target, type):
        target.__init__ = call  # type: ignore[misc]
        return target
    return cast(F, await_call if inspect.iscoroutinefunction(function) else call)


def own_keywords(rules: Keywords, given: dict[str, Any]) -> dict[str, Any]:
    """Applies `rules` to a caller's keywords, and returns those that Spanwise declares."""
    for name, remedy in rules.refused.items():
        if given.get(name) not in (None, _HARMLESS.get(name)):
            raise unsupported(name, remedy)
    dropped = (*rules.refused, *rules.no_effect, *rules.renamed)
    own = {name: value for name, value in given.items() if name not in dropped}
    for older, name in rules.renamed.items():
        if given.get(older) is not None:
            if own.get(name) is not None and own[name] != given[older]:
                raise InvalidInputError(f"Pass {name} or its older name {older}, not both.", older)
            own[name] = given[older]
    return own
