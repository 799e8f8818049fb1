"""Which family runs a checkpoint."""

from typing import Any

from spanwise.core.errors import CheckpointError
from spanwise.models.decoder import Decoder
from spanwise.models.llama import Llama

ARCHITECTURES: dict[str, type[Decoder]] = {"LlamaForCausalLM": Llama, "LLaMAForCausalLM": Llama}
MODEL_TYPES: dict[str, type[Decoder]] = {"llama": Llama}
"""For a config that was saved without a model, and so names no architecture."""


def family_of(config: dict[str, Any]) -> type[Decoder]:
    if config.get("quantization_config"):
        raise CheckpointError("This checkpoint has a quantization_config, which is not supported: use a 16-bit one.")
    architectures = config.get("architectures")
    names, known = (architectures, ARCHITECTURES) if architectures else ([config.get("model_type")], MODEL_TYPES)
    for name in names:
        if name in known:
            return known[name]
    raise CheckpointError(f"The architecture {names[0]!r} is not supported: use a LlamaForCausalLM checkpoint.")
