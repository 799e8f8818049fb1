"""Names an adapter. The engine cannot apply one, and refuses requests that carry it."""

from dataclasses import dataclass, field

from spanwise.core import checks


@dataclass(frozen=True)
class LoRARequest:
    lora_name: str
    lora_int_id: int = field(compare=False)
    lora_path: str = field(compare=False)

    def __post_init__(self) -> None:
        checks.integer("lora_int_id", self.lora_int_id, 1)
