"""The members of vLLM's `AsyncLLM` that only its programs need, and those that its `LLM` shares."""

from typing import TYPE_CHECKING, Any, cast

from spanwise.compat.configs import ModelConfig, VllmConfig
from spanwise.engine.input_processor import InputProcessor

if TYPE_CHECKING:
    from spanwise.async_llm import AsyncLLM

REMEDIES = {
    **dict.fromkeys(("collective_rpc", "apply_model"), "see load_weights, steering and hidden_layers"),
    **dict.fromkeys(("start_profile", "stop_profile"), "profile the process with py-spy or torch.profiler"),
    **dict.fromkeys(("enqueue", "enqueue_chat", "wait_for_completion"), "use llm_engine.add_request and step"),
    **dict.fromkeys(("add_lora", "remove_lora", "list_loras", "pin_lora"), "pass a lora_request with each request"),
    "release_kv_cache_memory": "call sleep, and then wake_up with the tag weights",
}


class Members:
    @property
    def _processor(self) -> InputProcessor:
        raise NotImplementedError  # as an ABC, its metaclass would clash with that of a program's subclass

    @property
    def vllm_config(self) -> VllmConfig:
        return self._processor.vllm_config

    @property
    def model_config(self) -> ModelConfig:
        return self.vllm_config.model_config

    @property
    def supported_tasks(self) -> tuple[str, ...]:
        return self._processor.tasks

    if not TYPE_CHECKING:  # which would then accept any name

        def __getattr__(self, name: str) -> Any:
            if name in REMEDIES:
                raise AttributeError(f"vLLM's {name} has no counterpart in Spanwise: {REMEDIES[name]}.")
            return object.__getattribute__(self, name)


class AsyncLLMMembers(Members):
    @property
    def tokenizer(self) -> Any:
        return self._processor.parser.tokenizer

    @property
    def is_stopped(self) -> bool:
        return cast("AsyncLLM", self).errored

    async def get_model_config(self) -> ModelConfig:
        return self.model_config

    async def get_supported_tasks(self) -> tuple[str, ...]:
        return self.supported_tasks

    def get_num_unfinished_requests(self) -> int:
        stats = cast("AsyncLLM", self).get_stats()
        return stats.num_running_reqs + stats.num_waiting_reqs

    @property
    def _processor(self) -> InputProcessor:
        return cast("AsyncLLM", self).input_processor
