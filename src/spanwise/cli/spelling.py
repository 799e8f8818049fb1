"""Rewrites vLLM's other spellings of flags, with underscores or dots, into those that argparse knows."""

import functools
import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from spanwise.cli.flags import flag_of, integer, json_object
from spanwise.options import EngineArgs
from spanwise.utils.declarations import options_of

VALUED_SWITCH = "--enable-chunked-prefill"


def with_dashes(arguments: list[str], known: Collection[str] = ()) -> list[str]:
    """Respells flags as argparse knows them. Underscores become dashes, except in the flags that are `known`.

    As in vLLM, `--flag.key value` sets one field of a JSON flag, and `--flag.key+ a,b` adds to a list. They apply on
    top of the flag's whole value, if that is given too.
    """
    end = arguments.index("--") if "--" in arguments else len(arguments)
    flags, dotted, rest = list[str](), list[tuple[str, list[str], str]](), iter(arguments[:end])
    for argument in rest:
        written, sign, value = argument.partition("=")
        if not re.fullmatch(r"--?[a-zA-Z_][\w.+-]*", written) or written in known:
            flags.append(argument)
            continue
        name, *path = written.split(".")
        name = name.replace("_", "-") if name.startswith("--") and name not in known else name
        if path and (name := _long_json_flags().get(name, name)).startswith("--"):
            dotted.append((name, path, value if sign else next(rest, "true")))
        else:
            flags.append(name if name == "--help" else ".".join([name, *path]) + sign + value)
    _drop_switch_value(flags)
    objects = {name: _whole_value(flags, name) for name, _, _ in dotted}
    for name, path, value in dotted:
        _set_field(objects[name], path, value)
    return flags + [f"{name}={json.dumps(fields)}" for name, fields in objects.items()] + arguments[end:]


@functools.cache
def _long_json_flags() -> dict[str, str]:
    """From the short flag of each option that holds a JSON config to its long one, as from -sc."""
    from spanwise.compat.options import OPTIONS

    configs = [option for name, option in {**OPTIONS, **options_of(EngineArgs)}.items() if name.endswith("_config")]
    return {option.short_flag: flag_of(option.name) for option in configs if option.short_flag}


def _drop_switch_value(flags: list[str]) -> None:
    """Older commands give one switch a value, as in `--enable-chunked-prefill False`. It has no effect either way."""
    for at, flag in enumerate(flags):
        if flag.startswith(f"{VALUED_SWITCH}="):
            flags[at] = VALUED_SWITCH
        elif flag == VALUED_SWITCH and "".join(flags[at + 1 : at + 2]).lower() in ("true", "false"):
            del flags[at + 1]


def _whole_value(flags: list[str], name: str) -> dict[str, Any]:
    """The JSON object that a flag was last given. One that is malformed is left for argparse to refuse."""
    whole: Any = {}
    for flag, following in zip(flags, [*flags[1:], ""], strict=False):
        written, sign, value = flag.partition("=")
        if _long_json_flags().get(written, written) == name:
            with suppress(ValueError):
                whole = json_object(value if sign else following)
    return whole if isinstance(whole, dict) else {}


def _set_field(fields: dict[str, Any], path: list[str], value: str) -> None:
    key = path[0].removesuffix("+")
    if path[1:]:
        fields[key] = inner if isinstance(inner := fields.get(key), dict) else {}
        _set_field(fields[key], path[1:], value)
    elif path[0].endswith("+"):
        earlier = fields.get(key, [])
        fields[key] = [*(earlier if isinstance(earlier, list) else [earlier]), *map(_field, value.split(","))]
    else:
        fields[key] = _field(value)


def _field(text: str) -> Any:
    for parse in (json.loads, integer):
        with suppress(ValueError):
            return text if text == "auto" else parse(text)
    return text
