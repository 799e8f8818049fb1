"""vLLM's transfer of weights over NCCL. TRL imports it as it loads, even for colocated training, which needs none."""

from typing import Any

from spanwise.core.errors import unsupported


class Refused:
    """Stands for each of those classes and functions: it can be imported and subclassed, but not called."""

    def __new__(cls, *arguments: Any, **options: Any) -> "Refused":
        raise unsupported("vllm.distributed.weight_transfer", 'call llm.load_weights, or give TRL vllm_mode="colocate"')
