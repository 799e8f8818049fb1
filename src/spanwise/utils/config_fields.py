"""Reads fields of a model's config.json."""

from collections.abc import Callable
from typing import Any

from spanwise.core.errors import unsupported
from spanwise.utils import checks


def section(config: dict[str, Any], name: str) -> dict[str, Any]:
    """An object within a model's config, or an empty one."""
    if not isinstance(content := config.get(name) or {}, dict):
        raise checks.invalid(name, "an object", content)
    return content


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model's text config, with the outer fields that it obeys. A text model's own config."""
    outer = {name: config[name] for name in ("tie_word_embeddings", "max_model_len") if name in config}
    return (section(config, "text_config") or config) | outer


def layer_types(config: dict[str, Any], count: int, kind: str, otherwise: Callable[[int], bool]) -> list[bool]:
    """Whether each layer is of this `kind`, and not full attention: by `layer_types`, if the config has them."""
    if not (types := config.get("layer_types")):
        return [otherwise(index) for index in range(count)]
    if not isinstance(types, list) or len(types) < count:
        raise checks.invalid("layer_types", f"a list of {count} names", types)
    return [checks.choice("layer_types", own, ("full_attention", kind)) == kind for own in types[:count]]


def require(config: dict[str, Any], required: dict[str, Any], remedy: str) -> None:
    """Refuses a config that gives one of these fields another value."""
    for name, value in required.items():
        if config.get(name) not in (None, value):
            raise unsupported(f"{name}={config[name]}", remedy)
