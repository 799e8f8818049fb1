"""The settings in adapter_config.json. One that changes a result is followed or refused."""

import math
import re
from typing import Any

from spanwise.core.errors import CheckpointError, unsupported
from spanwise.models.model import HEADS
from spanwise.utils import checks

CONFIG = "adapter_config.json"
MERGE = "merge the adapter into the checkpoint"

UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights"),
    *("task_type", "modules_to_save", "ensure_weight_tying", "trainable_token_indices", "use_dora"),
    # These only shaped training, or say what the saved tensors show anyway.
    *("auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "peft_version", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("bias", "lora_bias", "lora_dropout", "megatron_core", "qalora_group_size"),
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
}
"""Any other setting of a LoRA that is not empty may change its arithmetic, and is refused."""
KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
"""Values of `init_lora_weights`. The others edit the base model's weights, and suit only that edited model."""
CLASSIFIER_TASKS = {"SEQ_CLS": "sequence", "TOKEN_CLS": "token"}


def check_settings(config: dict[str, Any]) -> None:
    if checks.choice("peft_type", config.get("peft_type", "LORA"), ("LORA", "PROMPT_TUNING")) != "LORA":
        return
    if unknown := sorted(name for name, value in config.items() if value and name not in UNDERSTOOD):
        raise unsupported(unknown[0], MERGE)
    if (start := config.get("init_lora_weights", True)) not in KEEPS_THE_BASE:
        remedy = f"save it with path_initial_model_for_weight_conversion, or {MERGE}"
        raise unsupported(f"init_lora_weights={start!r:.100}, which edits the base model,", remedy)


def lora_scale(config: dict[str, Any], module: str, rank: int) -> float:
    """A module's `lora_alpha / r`, with `rank_pattern`, `alpha_pattern` and rsLoRA."""

    def setting(name: str, patterns: str) -> Any:
        try:
            own = [v for key, v in (config.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module)]
        except (re.error, AttributeError):
            raise checks.invalid(
                patterns, "a dictionary from regular expressions to numbers", config[patterns]
            ) from None
        return own[0] if own else config.get(name, 8)

    if not rank or setting("r", "rank_pattern") != rank:
        raise CheckpointError(
            f"{module} has rank {rank}, and {CONFIG} says otherwise: check that they belong together."
        )
    alpha = checks.number("lora_alpha", setting("lora_alpha", "alpha_pattern"), -1e30, 1e30)
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def trained_token_ids(config: dict[str, Any], module: str, vocab_size: int) -> list[int]:
    """The ids whose rows a table's `trainable_tokens_delta` holds. A head that is not listed follows the embeddings."""
    ids = config.get("trainable_token_indices")
    if isinstance(ids, dict) and ids:
        ids = next((own for name, own in ids.items() if module.endswith(name)), next(iter(ids.values())))
    return checks.token_ids("trainable_token_indices", ids, vocab_size)


def is_own_copy(config: dict[str, Any], module: str) -> bool:
    """Whether PEFT trained a copy of this table, and so untied it."""
    names = checks.items("modules_to_save", config.get("modules_to_save") or [], "names")
    return not config.get("ensure_weight_tying") and module.endswith(tuple(map(str, names)))


def classifier_kind(config: dict[str, Any]) -> str | None:
    """Gives "sequence" or "token", from `task_type` or else from the class that was tuned. None if neither says."""
    if kind := CLASSIFIER_TASKS.get(str(config.get("task_type"))):
        return kind
    mapping = config.get("auto_mapping")
    tuned = str(mapping.get("base_model_class")) if isinstance(mapping, dict) else ""
    return next((kind for end, kind in HEADS.items() if tuned.endswith(end) and end.endswith("Classification")), None)
