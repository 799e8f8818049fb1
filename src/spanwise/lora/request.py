"""An adapter as a caller names it."""

import os
from dataclasses import dataclass, field

from spanwise.compat.keywords import takes_vllm_keywords
from spanwise.utils import checks


@takes_vllm_keywords
@dataclass(frozen=True)
class LoRARequest:
    lora_name: str
    lora_int_id: int = field(compare=False)
    lora_path: str = field(compare=False)
    """A folder that PEFT saved, or a Hub name."""

    def __post_init__(self) -> None:
        checks.text("lora_name", self.lora_name)
        checks.integer("lora_int_id", self.lora_int_id, 1)
        if isinstance(self.lora_path, os.PathLike):
            object.__setattr__(self, "lora_path", os.fspath(self.lora_path))
        checks.text("lora_path", self.lora_path)
