# An import path of vLLM's, from the table in spanwise/compat/paths.py.
from spanwise.core.errors import SpanwiseError as VLLMError
from spanwise.core.errors import InvalidInputError as VLLMClientError
from spanwise.core.errors import InvalidInputError as VLLMValidationError
from spanwise.core.errors import EngineStoppedError as VLLMServerError

__all__ = ["VLLMError", "VLLMClientError", "VLLMValidationError", "VLLMServerError"]
