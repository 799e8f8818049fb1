"""Which family runs a checkpoint."""

from typing import Any

from spanwise.core.errors import CheckpointError
from spanwise.models.bert import Bert, DistilBert, Roberta
from spanwise.models.chatglm import ChatGlm
from spanwise.models.llama import Llama
from spanwise.models.model import HEADS, Model
from spanwise.models.prithvi import Prithvi
from spanwise.models.smolvlm import SmolVlm

DECODER_ENDINGS = ("ForCausalLM", "Model", "ForSequenceClassification", "ForTokenClassification")
ENCODERS: dict[str, type[Model]] = {"Bert": Bert, "Roberta": Roberta, "XLMRoberta": Roberta, "DistilBert": DistilBert}

ARCHITECTURES: dict[str, type[Model]] = {
    **{stem + ending: Llama for stem in ("Llama", "LLaMA") for ending in DECODER_ENDINGS},
    **{stem + ending: family for stem, family in ENCODERS.items() for ending in HEADS if ending != "ForCausalLM"},
    **dict.fromkeys(("ChatGLMModel", "ChatGLMForConditionalGeneration", "GLM4VForCausalLM"), ChatGlm),
    **dict.fromkeys(("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration"), SmolVlm),
    "PrithviGeoSpatialMAE": Prithvi,
    "Terratorch": Prithvi,
}
MODEL_TYPES: dict[str, type[Model]] = {
    "llama": Llama,
    "bert": Bert,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
    "distilbert": DistilBert,
}
"""For a config that was saved without a model, and so names no architecture."""


def family_of(config: dict[str, Any], implementation: str = "auto") -> type[Model]:
    architectures = config.get("architectures")
    name, known = (architectures[0], ARCHITECTURES) if architectures else (config.get("model_type"), MODEL_TYPES)
    if name not in known:
        raise CheckpointError(
            f"The architecture {name!r} is not supported: use a Llama, GLM-4, SmolVLM, BERT, RoBERTa, "
            "XLM-RoBERTa, DistilBERT or Prithvi checkpoint."
        )
    return known[name]
