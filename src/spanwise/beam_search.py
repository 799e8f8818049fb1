"""What `LLM.beam_search` returns."""

from dataclasses import dataclass

from spanwise.lora.request import LoRARequest
from spanwise.outputs import Logprob


@dataclass
class BeamSearchSequence:
    tokens: list[int | None]
    """The prompt's tokens, then the output's. None where a position came from an embedding or an image."""
    logprobs: list[dict[int, Logprob]]
    lora_request: LoRARequest | None = None
    cum_logprob: float = 0.0
    text: str | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]
    """The beams, best first."""
