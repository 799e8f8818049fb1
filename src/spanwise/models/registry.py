"""Which family runs a checkpoint."""

from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

from spanwise.core.errors import CheckpointError
from spanwise.models.model import HEADS, Model, head_of

DECODER_ENDINGS = ("ForCausalLM", "LMHeadModel", "Model", "ForSequenceClassification", "ForTokenClassification")
ENCODER_ENDINGS = [ending for ending, kind in HEADS.items() if kind != "language"]

# A family is named by its module under spanwise.models and its class, and is imported only when it is needed.
DECODERS = {
    "Llama": "text.llama:Llama",
    "LLaMA": "text.llama:Llama",
    "InternLM": "text.internlm:InternLm",
    "InternLM2": "text.internlm:InternLm2",
    "Qwen2": "text.qwen:Qwen2",
    "Qwen3": "text.qwen:Qwen3",
    "Qwen3Moe": "text.qwen:Qwen3Moe",
    "Qwen3Next": "text.qwen3_5:Qwen3Next",
    "Qwen3_5": "text.qwen3_5:Qwen35",
    "Qwen3_5Text": "text.qwen3_5:Qwen35",
    "Qwen3_5Moe": "text.qwen3_5:Qwen35Moe",
    "Qwen3_5MoeText": "text.qwen3_5:Qwen35Moe",
    "Qwen3VL": "text.qwen3_vl:Qwen3Vl",
    "Qwen3VLText": "text.qwen3_vl:Qwen3Vl",
    "Qwen3VLMoe": "text.qwen3_vl:Qwen3VlMoe",
    "Qwen3VLMoeText": "text.qwen3_vl:Qwen3VlMoe",
    "Mistral": "text.mistral:Mistral",
    "Mixtral": "text.mistral:Mixtral",
    "Gemma3": "text.gemma3:Gemma3",
    "Gemma3Text": "text.gemma3:Gemma3",
    "Gemma4": "text.gemma4:Gemma4",
    "Gemma4Text": "text.gemma4:Gemma4",
    "Gemma4Unified": "text.gemma4:Gemma4Unified",
    "Gemma4UnifiedText": "text.gemma4:Gemma4Unified",
    "GptOss": "text.gpt_oss:GptOss",
    "Phi3": "text.phi3:Phi3",
    "GPT2": "text.gpt2:Gpt2",
    "Lfm2": "text.lfm2:Lfm2",
}
ENCODERS = {
    "Bert": "encoders.bert:Bert",
    "Roberta": "encoders.bert:Roberta",
    "XLMRoberta": "encoders.bert:Roberta",
    "DistilBert": "encoders.bert:DistilBert",
    "MPNet": "encoders.mpnet:MpNet",
    "ModernBert": "encoders.modernbert:ModernBert",
    "NomicBert": "encoders.nomic:NomicBert",
}
ARCHITECTURES = {
    **{stem + ending: family for stem, family in DECODERS.items() for ending in DECODER_ENDINGS},
    **{stem + ending: family for stem, family in ENCODERS.items() for ending in ENCODER_ENDINGS},
    **dict.fromkeys(("ChatGLMModel", "ChatGLMForConditionalGeneration", "GLM4VForCausalLM"), "text.chatglm:ChatGlm"),
    **dict.fromkeys(("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration"), "vision.smolvlm:SmolVlm"),
    "Gemma3ForConditionalGeneration": "text.gemma3:Gemma3",
    "Gemma4ForConditionalGeneration": "text.gemma4:Gemma4",
    "Gemma4UnifiedForConditionalGeneration": "text.gemma4:Gemma4Unified",
    "Qwen3VLForConditionalGeneration": "text.qwen3_vl:Qwen3Vl",
    "Qwen3VLMoeForConditionalGeneration": "text.qwen3_vl:Qwen3VlMoe",
    "Qwen3_5ForConditionalGeneration": "text.qwen3_5:Qwen35",
    "Qwen3_5MoeForConditionalGeneration": "text.qwen3_5:Qwen35Moe",
    **dict.fromkeys(("PrithviGeoSpatialMAE", "Terratorch"), "vision.prithvi:Prithvi"),
}
MODEL_TYPES = {stem.lower().replace("_", ""): family for stem, family in (DECODERS | ENCODERS).items()}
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
    if is_embedding_gemma(config):
        family = "encoders.embedding_gemma:EmbeddingGemma"
    if family is not None and implementation != "transformers":
        return _imported(family)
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
    return _imported("fallback.model:Fallback")


def is_embedding_gemma(config: dict[str, Any]) -> bool:
    """It has no architecture of its own: it is a Gemma 3 that attends both ways, and has no LM head."""
    is_gemma = config.get("model_type") == "gemma3_text"
    return is_gemma and bool(config.get("use_bidirectional_attention")) and head_of(config) != "language"


def _imported(family: str) -> type[Model]:
    found: type[Model] = resolve_name(f"spanwise.models.{family}")
    return found
