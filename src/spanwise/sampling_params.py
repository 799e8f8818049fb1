"""An import path of vLLM's."""

from spanwise.core.beam_search import BeamSearchParams
from spanwise.core.sampling_params import LogitsProcessor, RequestOutputKind, SamplingParams
from spanwise.core.structured_outputs import GuidedDecodingParams, StructuredOutputsParams

__all__ = [
    "BeamSearchParams",
    "GuidedDecodingParams",
    "LogitsProcessor",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
]
