"""Which family runs a checkpoint."""

from importlib.util import find_spec
from typing import Any

from spanwise.core.errors import CheckpointError
from spanwise.models.encoders.bert import Bert, DistilBert, Roberta
from spanwise.models.model import HEADS, Model
from spanwise.models.text.chatglm import ChatGlm
from spanwise.models.text.gemma3 import Gemma3
from spanwise.models.text.gpt2 import Gpt2
from spanwise.models.text.internlm import InternLm, InternLm2
from spanwise.models.text.llama import Llama
from spanwise.models.text.mistral import Mistral, Mixtral
from spanwise.models.text.phi3 import Phi3
from spanwise.models.text.qwen import Qwen2, Qwen3, Qwen3Moe
from spanwise.models.vision.prithvi import Prithvi
from spanwise.models.vision.smolvlm import SmolVlm

DECODER_ENDINGS = ("ForCausalLM", "LMHeadModel", "Model", "ForSequenceClassification", "ForTokenClassification")
ENCODER_ENDINGS = [ending for ending, kind in HEADS.items() if kind != "language"]
DECODERS: dict[str, type[Model]] = {
    "Llama": Llama,
    "LLaMA": Llama,
    "InternLM": InternLm,
    "InternLM2": InternLm2,
    "Qwen2": Qwen2,
    "Qwen3": Qwen3,
    "Qwen3Moe": Qwen3Moe,
    "Mistral": Mistral,
    "Mixtral": Mixtral,
    "Gemma3": Gemma3,
    "Gemma3Text": Gemma3,
    "Phi3": Phi3,
    "GPT2": Gpt2,
}
ENCODERS: dict[str, type[Model]] = {"Bert": Bert, "Roberta": Roberta, "XLMRoberta": Roberta, "DistilBert": DistilBert}

ARCHITECTURES: dict[str, type[Model]] = {
    **{stem + ending: family for stem, family in DECODERS.items() for ending in DECODER_ENDINGS},
    **{stem + ending: family for stem, family in ENCODERS.items() for ending in ENCODER_ENDINGS},
    **dict.fromkeys(("ChatGLMModel", "ChatGLMForConditionalGeneration", "GLM4VForCausalLM"), ChatGlm),
    **dict.fromkeys(("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration"), SmolVlm),
    "Gemma3ForConditionalGeneration": Gemma3,
    "PrithviGeoSpatialMAE": Prithvi,
    "Terratorch": Prithvi,
}
MODEL_TYPES = {stem.lower(): family for stem, family in (DECODERS | ENCODERS).items()}
"""For a config that was saved without a model, and so names no architecture. The keys are letters and digits."""


def family_of(config: dict[str, Any], implementation: str = "auto") -> type[Model]:
    """With "auto", what has no family of its own goes to the fallback. With "transformers", everything does."""
    if architectures := config.get("architectures"):
        if not isinstance(architectures, list) or not isinstance(name := architectures[0], str):
            raise CheckpointError(f"architectures in config.json must be a list of names, not {architectures!r}.")
        family = ARCHITECTURES.get(name)
    else:
        name = str(config.get("model_type"))
        family = MODEL_TYPES.get("".join(filter(str.isalnum, name)))
    if family is not None and implementation != "transformers":
        return family
    if implementation not in ("auto", "transformers"):
        raise CheckpointError(
            f"The architecture {name!r} has no native family, which model_impl={implementation!r} asks for: "
            "leave that out to try the Transformers fallback."
        )
    if find_spec("transformers") is None:
        raise CheckpointError(
            f"The architecture {name!r} can be tried only on the Transformers fallback, which is not installed: "
            "run pip install '.[transformers]' in a clone of Spanwise."
        )
    from spanwise.models.fallback.model import Fallback  # Transformers takes seconds to import

    return Fallback
