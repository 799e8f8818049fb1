"""What `LLM.beam_search` takes and returns."""

from dataclasses import KW_ONLY, dataclass

from spanwise.core import checks
from spanwise.core.adapters import LoRARequest
from spanwise.core.outputs import Logprob
from spanwise.core.sampling_params import MOST_BEAMS, SamplingParams
from spanwise.core.structured_outputs import StructuredOutputsParams


@dataclass
class BeamSearchParams:
    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    _: KW_ONLY
    structured_outputs: StructuredOutputsParams | None = None

    def __post_init__(self) -> None:
        self.as_sampling_params()

    def as_sampling_params(self) -> SamplingParams:
        """The same search, for `generate`."""
        return SamplingParams(
            use_beam_search=True,
            n=checks.integer("beam_width", self.beam_width, 1, MOST_BEAMS),
            length_norm="output",
            early_stopping="never",
            **{name: value for name, value in vars(self).items() if name != "beam_width"},
        )


@dataclass
class BeamSearchSequence:
    tokens: list[int | None]
    """The prompt's, then the output's. None where a position came from an embedding or an image."""
    logprobs: list[dict[int, Logprob]]
    lora_request: LoRARequest | None = None
    cum_logprob: float = 0.0
    text: str | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]
    """Best first."""
