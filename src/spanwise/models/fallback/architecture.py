"""Finds a checkpoint's class in Transformers, and refuses what its config alone rules out."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from spanwise.cache.specs import Full
from spanwise.config import ModelShape
from spanwise.core.errors import CheckpointError, InvalidInputError
from spanwise.layers.rotary import TRAINED
from spanwise.models.kinds import kind_of
from spanwise.models.registry import what_runs

WITHHELD = {
    *("preprocessor_config", "max_model_len", "quantization_config"),  # Spanwise handles these
    *("auto_map", "transformers_weights", "fusion_config", "kernel_config"),  # these name code or files to load
    *("return_dict", "output_attentions", "output_hidden_states", "output_router_logits", "torchscript"),
}
"""The fields of a config that Transformers is not given."""
DEFAULT_POSITIONS = 2048
LAYER_TYPES = {"full_attention", "sliding_attention", "attention"}


class UnfitError(Exception):
    """Why a model cannot run here. Its text ends the sentence "... cannot run on the Transformers fallback:"."""


@contextmanager
def refusing(config: dict[str, Any]) -> Iterator[None]:
    """Turns any failure into a `CheckpointError` that names the architecture, and silences Transformers' logging."""
    logging: Any = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except (CheckpointError, InvalidInputError, MemoryError):
        raise
    except Exception as error:  # a model that is run in a way it does not expect can fail in any way
        reason = error if isinstance(error, UnfitError) else f"its code fails there ({type(error).__name__}: {error})"
        kind = kind_of(name := _name(config), config)
        what = f" It is {kind}." if kind else ""
        raise CheckpointError(
            f"The architecture {name!r} cannot run on the Transformers fallback: {reason}.{what} {what_runs()}"
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


class Architecture:
    """A checkpoint's model class and config in Transformers, and the `ModelShape` that they imply."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.name = _name(config)
        found = getattr(transformers, self.name, None)
        if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
            raise UnfitError(
                f"Transformers {transformers.__version__} does not have it, and a checkpoint's own code is never run"
            )
        self.model_class = cast(Any, found)
        if getattr(self.model_class, "_is_stateful", False):
            raise UnfitError("it keeps a state other than keys and values, as state-space and linear attention do")
        self.generates = self.name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        config_class: Any = self.model_class.config_class
        self.config: Any = config_class.from_dict(_as_data(config))
        self._check()
        self.shape = self._shape(config.get("max_model_len") or 0)

    def _check(self) -> None:
        config = self.config
        if config.get_text_config() is not config or getattr(config, "is_encoder_decoder", False):
            raise UnfitError("it has an encoder or a tower beside its decoder")
        if not self.generates and not self.name.endswith(("Model", "SequenceClassification", "TokenClassification")):
            raise UnfitError("its head is not a language model's or a classifier's")
        if others := sorted(set(getattr(config, "layer_types", None) or ()) - LAYER_TYPES):
            raise UnfitError(f"it has {others[0]} layers")
        if getattr(config, "attn_temperature_tuning", False):  # it starts too far out for the trial to see
            raise UnfitError("attn_temperature_tuning scales its queries by the length of Transformers' own cache")
        if not hasattr(sys.modules[self.model_class.__module__], "ALL_ATTENTION_FUNCTIONS"):
            raise UnfitError("it does not attend through Transformers' attention interface")

    def _shape(self, max_model_len: int) -> ModelShape:
        def size(*names: str, default: int | None = None) -> int:
            value = next(filter(None, (getattr(self.config, name, None) for name in names)), default)
            if not isinstance(value, int) or value < 1:
                raise UnfitError(f"its config has no single, positive {names[0]}")
            return value

        width, num_heads = size("hidden_size"), size("num_attention_heads")
        dim = max(size("qk_head_dim", "head_dim", default=width // num_heads), size("v_head_dim", default=1))
        # A config may carry sizes that its model never reads. A cache that is too large does no harm.
        known = {*dir(type(self.config)), *self.config.attribute_map}
        num_kv_heads = size("num_key_value_heads", default=num_heads) if "num_key_value_heads" in known else num_heads
        if getattr(self.config, "multi_query", False) and not getattr(self.config, "new_decoder_architecture", False):
            num_kv_heads = 1
        if "head_dim" not in known:
            dim = max(dim, width // num_heads)
        positions = size("max_position_embeddings", default=DEFAULT_POSITIONS)
        scalings = getattr(self.config, "rope_parameters", None) or {}
        for scaling in (scalings, *scalings.values()):
            # Past these lengths, Transformers would scale every row's RoPE by the longest sequence in the batch.
            if isinstance(scaling, dict) and (kind := scaling.get("rope_type")) in ("longrope", "dynamic"):
                positions = min(positions, scaling[TRAINED]) if kind == "longrope" else positions
                if max_model_len > positions:
                    raise UnfitError(f"its {kind} scaling is followed only up to max_model_len={positions}")
        specs, is_gemma = (Full(num_kv_heads, dim),) * size("num_hidden_layers"), "gemma" in self.config.model_type
        return ModelShape(size("vocab_size"), width, specs, positions, kv_dtype="bfloat16" if is_gemma else "float16")


def _name(config: dict[str, Any]) -> str:
    model_type = str(config.get("model_type"))
    return str((config.get("architectures") or [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type, model_type)])[0])


def _as_data(config: dict[str, Any]) -> dict[str, Any]:
    """A copy of the config without the fields that could make Transformers load code.

    An "implementation" may name a repository of kernels, which it would fetch and import.
    """
    return {
        name: _copied(value)
        for name, value in config.items()
        if not (name in WITHHELD or str(name).startswith("_") or "implementation" in str(name))
    }


def _copied(value: Any) -> Any:
    if isinstance(value, dict):  # JSON has no infinity, so Transformers spells it as an object
        return float(value["__float__"]) if value.keys() == {"__float__"} else _as_data(value)
    return [_copied(item) for item in value] if isinstance(value, list) else value
