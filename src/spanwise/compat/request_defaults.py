"""vLLM's engine options that stand for a setting of every request."""

from dataclasses import fields, replace
from typing import Any

from spanwise.compat.configs import StructuredOutputsConfig, VllmConfig
from spanwise.options import EngineArgs
from spanwise.sampling_params import SamplingParams
from spanwise.utils import checks


class RequestDefaults:
    """Applies `structured_outputs_config` and the engine's `logits_processors` to each request."""

    def __init__(self, args: EngineArgs, config: VllmConfig) -> None:
        self._is_compact, self._processors = (
            _checked_config(args.structured_outputs_config).disable_any_whitespace,
            None,
        )
        if args.logits_processors:
            from spanwise.compat.logits_processors import EngineProcessors  # which needs PyTorch

            self._processors = EngineProcessors(args.logits_processors, config)

    def apply(self, params: SamplingParams) -> None:
        """Edits a request's own copy of its parameters."""
        own = params.structured_outputs
        if self._is_compact and own and own.kind not in ("regex", "choice", "grammar") and not own.whitespace_pattern:
            params.structured_outputs = replace(own, disable_any_whitespace=True)
        if self._processors is not None:
            params.logits_processors = [*self._processors.for_request(params), *(params.logits_processors or ())]


def _checked_config(given: Any) -> StructuredOutputsConfig:
    if isinstance(given, StructuredOutputsConfig):
        return given
    if not isinstance(given, dict | None):
        raise checks.invalid("structured_outputs_config", "a dictionary or a StructuredOutputsConfig", given)
    for name in given or ():
        checks.choice("structured_outputs_config", name, [field.name for field in fields(StructuredOutputsConfig)])
    return StructuredOutputsConfig(**given or {})
