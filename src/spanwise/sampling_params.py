"""An import path of vLLM's."""

from spanwise.core.sampling_params import LogitsProcessor, RequestOutputKind, SamplingParams

__all__ = ["LogitsProcessor", "RequestOutputKind", "SamplingParams"]
