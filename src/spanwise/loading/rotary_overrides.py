"""Makes an override of the rotary settings take effect, whichever of their two spellings the checkpoint has."""

from collections.abc import Mapping
from typing import Any

SPELLINGS = ("rope_parameters", "rope_scaling")
OUTER = ("rope_theta", "partial_rotary_factor")
"""The settings that older configs keep beside `rope_scaling`, and newer ones within `rope_parameters`."""
UNSCALED = (*OUTER, "mrope_section", "mrope_interleaved")
"""Those that describe the trained model, and so outlast a change of scaling."""


def with_rotary_overrides(saved: Mapping[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """`config` is `saved` with its overrides. A scaling that names its type, or is None, replaces the saved one."""
    changed = {name: config[name] for name in (*OUTER, *SPELLINGS) if name in config and _differs(saved, config, name)}
    given = [own.get(name) or {} for own in (saved, changed) for name in SPELLINGS]
    if not changed or not all(isinstance(own, Mapping) for own in given):
        return config
    old, new = {**given[0], **given[1]}, {**given[2], **given[3]}
    outer = {name: changed[name] for name in OUTER if changed.get(name) is not None}
    if any(isinstance(value, Mapping) for value in (*old.values(), *new.values())):  # a set for each type of layer
        if "rope_parameters" in changed or "full_attention" not in given[0]:
            return config
        return config | {"rope_parameters": {**given[0], "full_attention": {**old["full_attention"], **outer}}}
    if changed.keys() & SPELLINGS and (not new or new.keys() & {"type", "rope_type"}):
        old = {name: value for name, value in old.items() if name in UNSCALED}
    merged = (old | outer | new) if old or new else None
    return config | {name: merged for name in SPELLINGS if name in config}


def _differs(saved: Mapping[str, Any], config: Mapping[str, Any], name: str) -> bool:
    return name not in saved or saved[name] != config[name]
