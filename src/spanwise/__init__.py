"""Spanwise: an inference engine in which any input composes with any output.

Names load on first use, so that importing the package, as `spanwise --help` does, does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spanwise.core.adapters import LoRARequest as LoRARequest
    from spanwise.core.beam_search import BeamSearchOutput as BeamSearchOutput
    from spanwise.core.beam_search import BeamSearchParams as BeamSearchParams
    from spanwise.core.beam_search import BeamSearchSequence as BeamSearchSequence
    from spanwise.core.engine_args import AsyncEngineArgs as AsyncEngineArgs
    from spanwise.core.engine_args import EngineArgs as EngineArgs
    from spanwise.core.errors import CheckpointError as CheckpointError
    from spanwise.core.errors import EngineStoppedError as EngineStoppedError
    from spanwise.core.errors import InvalidInputError as InvalidInputError
    from spanwise.core.outputs import ClassificationOutput as ClassificationOutput
    from spanwise.core.outputs import ClassificationRequestOutput as ClassificationRequestOutput
    from spanwise.core.outputs import CompletionOutput as CompletionOutput
    from spanwise.core.outputs import EmbeddingOutput as EmbeddingOutput
    from spanwise.core.outputs import EmbeddingRequestOutput as EmbeddingRequestOutput
    from spanwise.core.outputs import Logprob as Logprob
    from spanwise.core.outputs import PoolingOutput as PoolingOutput
    from spanwise.core.outputs import PoolingRequestOutput as PoolingRequestOutput
    from spanwise.core.outputs import RequestOutput as RequestOutput
    from spanwise.core.outputs import ScoringOutput as ScoringOutput
    from spanwise.core.outputs import ScoringRequestOutput as ScoringRequestOutput
    from spanwise.core.pooling_params import PoolerConfig as PoolerConfig
    from spanwise.core.pooling_params import PoolingParams as PoolingParams
    from spanwise.core.sampling_params import SamplingParams as SamplingParams
    from spanwise.core.structured_outputs import GuidedDecodingParams as GuidedDecodingParams
    from spanwise.core.structured_outputs import StructuredOutputsParams as StructuredOutputsParams
    from spanwise.engine.async_llm import AsyncLLM as AsyncLLM
    from spanwise.engine.async_llm_engine import AsyncLLMEngine as AsyncLLMEngine
    from spanwise.engine.llm import LLM as LLM
    from spanwise.engine.request_logger import RequestLogger as RequestLogger
    from spanwise.prompts.forms import EmbedsPrompt as EmbedsPrompt
    from spanwise.prompts.forms import PartsPrompt as PartsPrompt
    from spanwise.prompts.forms import PromptType as PromptType
    from spanwise.prompts.forms import TextPrompt as TextPrompt
    from spanwise.prompts.forms import TokensPrompt as TokensPrompt
    from spanwise.readouts.dry import DryProcessor as DryProcessor

__version__ = "0.1.0"

_EXPORTS = {
    "core.adapters": ["LoRARequest"],
    "core.beam_search": ["BeamSearchOutput", "BeamSearchParams", "BeamSearchSequence"],
    "core.engine_args": ["AsyncEngineArgs", "EngineArgs"],
    "core.errors": ["CheckpointError", "EngineStoppedError", "InvalidInputError"],
    "core.outputs": [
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
    "core.pooling_params": ["PoolerConfig", "PoolingParams"],
    "core.sampling_params": ["SamplingParams"],
    "core.structured_outputs": ["GuidedDecodingParams", "StructuredOutputsParams"],
    "engine.async_llm": ["AsyncLLM"],
    "engine.async_llm_engine": ["AsyncLLMEngine"],
    "engine.request_logger": ["RequestLogger"],
    "readouts.dry": ["DryProcessor"],
    "engine.llm": ["LLM"],
    "prompts.forms": ["EmbedsPrompt", "PartsPrompt", "PromptType", "TextPrompt", "TokensPrompt"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'spanwise' has no attribute {name!r}")
    return getattr(import_module(f"spanwise.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
