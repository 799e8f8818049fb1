"""Maps a checkpoint's architecture to the family that runs it, and explains why if none does."""

from collections.abc import Iterable
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

from spanwise.core.errors import CheckpointError
from spanwise.models.kinds import kind_of
from spanwise.models.model import HEADS, Model, head_of
from spanwise.utils import checks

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
    "EmbeddingGemma": "encoders.embedding_gemma:EmbeddingGemma",
}
WITH_TOWERS = {
    "Qwen3VL": "text.qwen3_vl:Qwen3Vl",
    "Qwen3VLMoe": "text.qwen3_vl:Qwen3VlMoe",
    "Qwen3_5": "text.qwen3_5:Qwen35",
    "Qwen3_5Moe": "text.qwen3_5:Qwen35Moe",
    "Gemma3": "text.gemma3:Gemma3",
    "Gemma4": "text.gemma4:Gemma4",
    "Gemma4Unified": "text.gemma4:Gemma4Unified",
    "Idefics3": "vision.smolvlm:SmolVlm",
    "SmolVLM": "vision.smolvlm:SmolVlm",
}
OTHERS = {
    "ChatGLM": ("text.chatglm:ChatGlm", ("ChatGLMModel", "ChatGLMForConditionalGeneration")),
    "GLM4V": ("text.chatglm:ChatGlm", ("GLM4VForCausalLM",)),
    "Prithvi": ("vision.prithvi:Prithvi", ("PrithviGeoSpatialMAE", "Terratorch")),
}
"""Families whose architectures' names follow no rule, each with those names."""
ARCHITECTURES = {
    **{stem + ending: family for stem, family in DECODERS.items() for ending in DECODER_ENDINGS},
    **{stem + ending: family for stem, family in ENCODERS.items() for ending in ENCODER_ENDINGS},
    **{f"{stem}ForConditionalGeneration": family for stem, family in WITH_TOWERS.items()},
    **{name: family for family, names in OTHERS.values() for name in names},
}
MODEL_TYPES = {stem.lower().replace("_", ""): family for stem, family in (DECODERS | ENCODERS).items()}
"""For a config that was saved without a model, and so names no architecture. The keys are letters and digits."""


def family_of(config: dict[str, Any], implementation: str = "auto") -> type[Model]:
    """The model class for a config. `implementation` is the option `model_impl`.

    With "auto", what has no family of its own goes to the fallback. With "transformers", everything does.
    """
    name = _name_of(config)
    if is_embedding_gemma(config):
        family: str | None = ENCODERS["EmbeddingGemma"]
    elif not config.get("architectures") and name.startswith("prithvi_eo"):  # the bare backbone, in timm's layout
        family = OTHERS["Prithvi"][0]
    elif config.get("architectures"):
        family = ARCHITECTURES.get(name)
    else:
        family = MODEL_TYPES.get("".join(filter(str.isalnum, name)))
    if family is None or implementation == "transformers":
        _check_fallback(name, config, implementation, has_family=family is not None)
        family = "fallback.model:Fallback"
    found: type[Model] = resolve_name(f"spanwise.models.{family}")
    return found


def is_embedding_gemma(config: dict[str, Any]) -> bool:
    """EmbeddingGemma has no architecture of its own: it is a bidirectional Gemma 3 with no LM head."""
    is_gemma = config.get("model_type") == "gemma3_text"
    return is_gemma and bool(config.get("use_bidirectional_attention")) and head_of(config) != "language"


def what_runs() -> str:
    """The list of supported families, with which a refusal of an architecture ends."""
    return (
        "These families are native:\n"
        f"  Decoders: {_listed(DECODERS)}\n"
        f"  With images: {_listed(WITH_TOWERS)}\n"
        f"  Text encoders: {_listed(ENCODERS)}\n"
        f"  Others: {_listed(OTHERS)}\n"
        "Most other text decoders run on the Transformers fallback. See docs/families.md."
    )


def _listed(stems: Iterable[str]) -> str:
    """The families' names, without variants and other spellings."""
    return ", ".join(own.replace("_", ".") for own in stems if not own.endswith(("Text", "Moe", "Unified", "LLaMA")))


def _name_of(config: dict[str, Any]) -> str:
    if architectures := config.get("architectures"):
        if not isinstance(architectures, list) or not isinstance(name := architectures[0], str):
            raise CheckpointError(f"architectures in config.json must be a list of names, not {architectures!r}.")
        return name
    if "rope_ntk_alpha" in config:
        raise CheckpointError(
            "This is gpt-oss in OpenAI's own layout, as in its original/ folder: name the folder above it, which has "
            "the same weights in Transformers' layout."
        )
    if named := next(filter(None, map(config.get, ("model_type", "architecture", "_class_name"))), None):
        return str(named)  # the last two are timm's and Diffusers'
    raise CheckpointError(
        "config.json has neither architectures nor a model_type: name a checkpoint in Transformers' format. "
        + what_runs()
    )


def _check_fallback(name: str, config: dict[str, Any], implementation: str, has_family: bool) -> None:
    """Refuses what cannot go to the fallback. That takes neither Transformers nor any weights."""
    is_allowed, is_installed = implementation in ("auto", "transformers"), find_spec("transformers") is not None
    kind = "a text encoder" if is_embedding_gemma(config) else kind_of(name, config)
    # The fallback judges what may be a decoder with further parts, since it can run some of those on text alone.
    has_decoder = name.endswith(("ForCausalLM", "LMHeadModel")) or {"vision_config", "vocab_size"} <= config.keys()
    if is_allowed and is_installed and (kind is None or has_decoder):
        return
    subject = f"The architecture {checks.quoted(name)}"
    if has_family and kind:
        raise CheckpointError(f"{subject} is {kind}, which the Transformers fallback cannot run: leave model_impl out.")
    if kind:
        problem = f"is {kind}, which is not supported{_without_head(name)}"
    elif not is_allowed:
        problem = (
            f"has no native family, which model_impl={implementation!r} asks for: "
            "leave that out to try the Transformers fallback"
        )
    else:
        problem = (
            "can be tried only on the Transformers fallback, which is not installed: "
            "run pip install '.[transformers]' in a clone of Spanwise"
        )
    own_code = " The code that its auto_map names is never run." if config.get("auto_map") else ""
    raise CheckpointError(f"{subject} {problem}.{own_code} {what_runs()}")


def _without_head(name: str) -> str:
    """The remedy for a native family under an unsupported head. It is empty for any other architecture."""
    if (body := name.rpartition("For")[0] + "Model") not in ARCHITECTURES:
        return ""
    return f': to embed with it, pass hf_overrides={{"architectures": ["{body}"]}}'
