"""Spanwise: an inference engine in which any input composes with any output.

Names load on first use, so that importing the package, as `spanwise --help` does, does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spanwise.core.adapters import LoRARequest as LoRARequest
    from spanwise.core.engine_args import EngineArgs as EngineArgs
    from spanwise.core.errors import CheckpointError as CheckpointError
    from spanwise.core.errors import InvalidInputError as InvalidInputError
    from spanwise.core.outputs import CompletionOutput as CompletionOutput
    from spanwise.core.outputs import Logprob as Logprob
    from spanwise.core.outputs import RequestOutput as RequestOutput
    from spanwise.core.sampling_params import SamplingParams as SamplingParams
    from spanwise.engine.llm import LLM as LLM
    from spanwise.prompts.forms import EmbedsPrompt as EmbedsPrompt
    from spanwise.prompts.forms import PartsPrompt as PartsPrompt
    from spanwise.prompts.forms import PromptType as PromptType
    from spanwise.prompts.forms import TextPrompt as TextPrompt
    from spanwise.prompts.forms import TokensPrompt as TokensPrompt

__version__ = "0.1.0"

_EXPORTS = {
    "core.adapters": ["LoRARequest"],
    "core.engine_args": ["EngineArgs"],
    "core.errors": ["CheckpointError", "InvalidInputError"],
    "core.outputs": ["CompletionOutput", "Logprob", "RequestOutput"],
    "core.sampling_params": ["SamplingParams"],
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
