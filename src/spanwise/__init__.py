"""Spanwise: an inference engine in which any input composes with any output.

Names load on first use, so that importing the package, as `spanwise --help` does, does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from spanwise.compat import importer as _importer

if TYPE_CHECKING:
    from spanwise.async_llm import AsyncLLM as AsyncLLM
    from spanwise.beam_search import BeamSearchOutput as BeamSearchOutput
    from spanwise.beam_search import BeamSearchSequence as BeamSearchSequence
    from spanwise.compat.llm_engine import LLMEngine as LLMEngine
    from spanwise.core.errors import CheckpointError as CheckpointError
    from spanwise.core.errors import EngineAsleepError as EngineAsleepError
    from spanwise.core.errors import EngineStoppedError as EngineStoppedError
    from spanwise.core.errors import InvalidInputError as InvalidInputError
    from spanwise.core.errors import SpanwiseError as SpanwiseError
    from spanwise.engine.async_llm_engine import AsyncLLMEngine as AsyncLLMEngine
    from spanwise.engine.request_logger import RequestLogger as RequestLogger
    from spanwise.inputs import EmbedsPrompt as EmbedsPrompt
    from spanwise.inputs import PartsPrompt as PartsPrompt
    from spanwise.inputs import PromptType as PromptType
    from spanwise.inputs import TextPrompt as TextPrompt
    from spanwise.inputs import TokensPrompt as TokensPrompt
    from spanwise.llm import LLM as LLM
    from spanwise.logprobs import Logprob as Logprob
    from spanwise.lora.request import LoRARequest as LoRARequest
    from spanwise.options import AsyncEngineArgs as AsyncEngineArgs
    from spanwise.options import EngineArgs as EngineArgs
    from spanwise.outputs import ClassificationOutput as ClassificationOutput
    from spanwise.outputs import ClassificationRequestOutput as ClassificationRequestOutput
    from spanwise.outputs import CompletionOutput as CompletionOutput
    from spanwise.outputs import EmbeddingOutput as EmbeddingOutput
    from spanwise.outputs import EmbeddingRequestOutput as EmbeddingRequestOutput
    from spanwise.outputs import PoolingOutput as PoolingOutput
    from spanwise.outputs import PoolingRequestOutput as PoolingRequestOutput
    from spanwise.outputs import RequestOutput as RequestOutput
    from spanwise.outputs import ScoringOutput as ScoringOutput
    from spanwise.outputs import ScoringRequestOutput as ScoringRequestOutput
    from spanwise.pooling_params import PoolerConfig as PoolerConfig
    from spanwise.pooling_params import PoolingParams as PoolingParams
    from spanwise.readouts.dry import DryProcessor as DryProcessor
    from spanwise.sampling_params import BeamSearchParams as BeamSearchParams
    from spanwise.sampling_params import SamplingParams as SamplingParams
    from spanwise.steering import Steering as Steering
    from spanwise.structured_outputs import GuidedDecodingParams as GuidedDecodingParams
    from spanwise.structured_outputs import StructuredOutputsParams as StructuredOutputsParams

__version__ = "0.1.0"

_EXPORTS = {
    "lora.request": ["LoRARequest"],
    "beam_search": ["BeamSearchOutput", "BeamSearchSequence"],
    "options": ["AsyncEngineArgs", "EngineArgs"],
    "core.errors": ["CheckpointError", "EngineAsleepError", "EngineStoppedError", "InvalidInputError", "SpanwiseError"],
    "outputs": [
        "ClassificationOutput",
        "ClassificationRequestOutput",
        "CompletionOutput",
        "EmbeddingOutput",
        "EmbeddingRequestOutput",
        "Logprob",
        "PoolingOutput",
        "PoolingRequestOutput",
        "RequestOutput",
        "ScoringOutput",
        "ScoringRequestOutput",
    ],
    "pooling_params": ["PoolerConfig", "PoolingParams"],
    "sampling_params": ["BeamSearchParams", "SamplingParams"],
    "steering": ["Steering"],
    "structured_outputs": ["GuidedDecodingParams", "StructuredOutputsParams"],
    "async_llm": ["AsyncLLM"],
    "engine.async_llm_engine": ["AsyncLLMEngine"],
    "engine.request_logger": ["RequestLogger"],
    "readouts.dry": ["DryProcessor"],
    "llm": ["LLM"],
    "compat.llm_engine": ["LLMEngine"],
    "inputs": ["EmbedsPrompt", "PartsPrompt", "PromptType", "TextPrompt", "TokensPrompt"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = list(_MODULE_OF)

_importer.install()


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'spanwise' has no attribute {name!r}")
    return getattr(import_module(f"spanwise.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
