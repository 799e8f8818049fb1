"""Makes an override of the rotary settings take effect, whichever of their two spellings the checkpoint has.

Older configs have `rope_scaling`, with `rope_theta` beside it. Newer ones have all of it in `rope_parameters`, either
once or for each layer type.
"""

from collections.abc import Mapping
from typing import Any

SPELLINGS = ("rope_parameters", "rope_scaling")
TYPE_NAMES = ("type", "rope_type")
TOP_LEVEL = ("rope_theta", "partial_rotary_factor")
"""The settings that older configs keep beside `rope_scaling`, and newer ones within `rope_parameters`."""
UNSCALED = (*TOP_LEVEL, "mrope_section", "mrope_interleaved")
"""The settings that describe the trained model, and so outlast a change of scaling."""

Settings = Mapping[str, Any]


def with_rotary_overrides(saved: Settings, config: dict[str, Any]) -> dict[str, Any]:
    """`config` is `saved` with its overrides. The result spells them as the checkpoint does."""
    changed = [name for name in (*TOP_LEVEL, *SPELLINGS) if (saved.get(name) or None) != (config.get(name) or None)]
    if not changed:
        return config
    if not all(isinstance(own.get(name) or {}, Mapping) for own in (saved, config) for name in SPELLINGS):
        return config  # the model's own checks name the cause
    parameters, scaling = (saved.get(name) or {} for name in SPELLINGS)
    top_level = {name: config[name] for name in TOP_LEVEL if name in changed and config.get(name) is not None}
    given = [config.get(name) or {} for name in SPELLINGS if name in changed]
    new = {name: value for own in given for name, value in own.items()} if given else None

    if _is_per_layer_type(parameters) or _is_per_layer_type(new or {}):
        parameters, scaling = _per_layer_type(parameters, scaling, top_level, new)
    elif new is not None or (top_level and (parameters or scaling)):
        old = {**parameters, **scaling}
        merged = {**_with_scaling(old, new)}
        merged |= {name: value for name, value in top_level.items() if merged.get(name) == old.get(name)}
        parameters, scaling = (merged, {}) if parameters else ({}, merged)
    rest = {name: value for name, value in config.items() if name not in SPELLINGS}
    spelled = {name: own for name, own in zip(SPELLINGS, (parameters, scaling), strict=True) if own}
    return rest | spelled


def _is_per_layer_type(settings: Settings) -> bool:
    return any(isinstance(value, Mapping) for value in settings.values())


def _per_layer_type(
    parameters: Settings, scaling: Settings, top_level: Settings, new: Settings | None
) -> tuple[Settings, Settings]:
    """The new `rope_parameters` and `rope_scaling`, where the checkpoint or the override has settings by layer type.

    `top_level` goes to the global layers. A `new` that names no layer type becomes `rope_scaling`, since each family
    knows which layers that is meant for.
    """
    types = dict(parameters) if _is_per_layer_type(parameters) else {}
    if top_level and types.get("full_attention"):
        types["full_attention"] = {**types["full_attention"], **top_level}
    if new is None:
        return types, scaling
    if not new:
        return {name: own and _with_scaling(own, {}) for name, own in types.items()}, {}
    if not _is_per_layer_type(new):
        return types, new
    types |= {name: _with_scaling(types.get(name) or {}, own) for name, own in new.items() if isinstance(own, Mapping)}
    if flat := {name: value for name, value in new.items() if not isinstance(value, Mapping)}:
        return types, flat
    return types, {} if "full_attention" in new else scaling


def _with_scaling(old: Settings, new: Settings | None) -> Settings:
    """Applies `new` to `old`: one that names its type replaces the scaling, `{}` removes it, and any other edits it."""
    if new is None or (new and not new.keys() & TYPE_NAMES):
        return {**old, **(new or {})}
    if len({str(new[name]) for name in TYPE_NAMES if name in new}) > 1:  # the stale one of the two is dropped
        new = {name: value for name, value in new.items() if name not in TYPE_NAMES or value != old.get(name)}
    return {name: value for name, value in old.items() if name in UNSCALED} | dict(new or {"rope_type": "default"})
