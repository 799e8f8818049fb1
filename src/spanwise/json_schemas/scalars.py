"""Merges the constraints on a string or a number, and tests constants against them."""

import math
import operator
from fractions import Fraction
from typing import Any

from spanwise.json_schemas import probes
from spanwise.json_schemas.branches import Branch, Parts, scalars_of, types_of, values_of
from spanwise.json_schemas.document import Document
from spanwise.json_schemas.formats import FORMATS
from spanwise.json_schemas.keywords import Part
from spanwise.json_schemas.patterns import respelled, without_look_around
from spanwise.utils import checks

MAX_EXACT_INTEGER = 2**53  # llguidance reads every number as a double
MAX_LENGTH = 2**31 - 1
MAX_MULTIPLES = 1000
PROBE_STEPS, PROBED_DIGITS = 50, 6

_BOUNDS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}


def count_range(parts: Parts, noun: str) -> tuple[int, int | None]:
    """The least and the most of `noun`, which is "Length", "Items" or "Properties"."""
    most = min(values_of(parts, f"max{noun}"), default=math.inf)
    return int(max(values_of(parts, f"min{noun}"), default=0)), None if most > MAX_LENGTH else int(most)


def count_keywords(noun: str, least: int, most: int | None) -> Part:
    return ({f"min{noun}": least} if least else {}) | ({} if most is None else {f"max{noun}": most})


def is_integer(parts: Parts) -> bool:
    return any("number" not in names for names in values_of(parts, "type"))


def string_shapes(document: Document, parts: Parts) -> list[Part]:
    """Returns the plain schema of the strings that satisfy `parts`, or nothing if there are none."""
    least, most = count_range(parts, "Length")
    if most is not None and least > most:
        return []
    plain = {"type": "string"} | count_keywords("Length", least, most)
    if not (conditions := _conditions(document, parts)):
        return [plain]
    shape = plain | (conditions[0] if len(conditions) == 1 else {"allOf": conditions})
    document.spend(PROBE_STEPS)
    if (verdict := probes.verdict(shape)) == "unsupported":
        document.give_up(f"the patterns, formats and lengths of {checks.quoted(shape)} together")
        return [{"type": "string"} | conditions[0]]
    return [shape] if verdict == "fine" else []


def _conditions(document: Document, parts: Parts) -> list[Part]:
    """Returns a schema for each pattern and format, which llguidance can enforce."""
    patterns, found = values_of(parts, "pattern"), list[tuple[str, str]]()
    for name in values_of(parts, "format"):
        if name in FORMATS:
            found += FORMATS[name].items()
        elif not patterns:  # zod gives its own formats a pattern that defines them
            document.give_up(f"the format {checks.quoted(name)}")
    found += [("pattern", each) for pattern in patterns for each in enforceable_patterns(document, pattern)]
    return [{keyword: value} for keyword, value in dict.fromkeys(found)]


def enforceable_patterns(document: Document, pattern: str) -> list[str]:
    """Returns patterns that llguidance can enforce, and which together stand for `pattern`."""

    def is_supported(each: str) -> bool:
        document.spend(PROBE_STEPS)
        return probes.verdict({"type": "string", "pattern": each}) != "unsupported"

    if is_supported(pattern):
        return [pattern]
    rewritten = without_look_around(respelled(pattern))
    supported = list(filter(is_supported, rewritten.patterns))
    if not rewritten.is_exact or supported != rewritten.patterns:
        document.give_up(f"the look-around, back-reference or syntax of the pattern {checks.quoted(pattern)}")
    return supported


def number_shapes(document: Document, parts: Parts) -> list[Part]:
    """Returns the plain schema of the numbers that satisfy `parts`, or nothing if there are none."""
    plain: Part = {"type": "integer" if is_integer(parts) else "number"}
    bounds = {key: (max if "inimum" in key else min)(found) for key in _BOUNDS if (found := values_of(parts, key))}
    step = _common_multiple(values_of(parts, "multipleOf"))
    if not bounds and not step:
        return [plain]
    document.spend(PROBE_STEPS)
    if probes.verdict(plain | bounds) == "unsupported":  # the ends of int64 or of a float, as zod writes them
        bounds = {key: _within_doubles(key, bound) for key, bound in bounds.items()}
    if (verdict := probes.verdict(plain | bounds)) == "empty":
        return []
    if verdict == "unsupported":
        document.give_up(checks.quoted(bounds))
        return [plain]
    if not step or probes.verdict(plain | bounds | step, PROBED_DIGITS) == "fine":
        return [plain | bounds | step]
    if (multiples := _multiples(bounds, step["multipleOf"])) is not None:
        return constant_shapes(document, [value for value in multiples if _admits_number(parts, value)])
    document.give_up(checks.quoted(bounds | step))
    return [plain | bounds]


def _multiples(bounds: Part, step: float) -> list[float] | None:
    """Lists the multiples in a range if they are few. llguidance misses some, and runs out of fuel on a large step."""
    lows, highs = ([bound for key, bound in bounds.items() if end in key] for end in ("inimum", "aximum"))
    if not lows or not highs:
        return None
    exact = Fraction(str(step))
    first, last = math.floor(Fraction(max(lows)) / exact), math.ceil(Fraction(min(highs)) / exact)
    return [_as_number(times * exact) for times in range(first, last + 1)] if last - first <= MAX_MULTIPLES else None


def _as_number(exact: Fraction) -> float:
    return int(exact) if exact.denominator == 1 or abs(exact) > MAX_EXACT_INTEGER else float(exact)


def _within_doubles(keyword: str, bound: float) -> float:
    return max(bound, -MAX_EXACT_INTEGER) if "inimum" in keyword else min(bound, MAX_EXACT_INTEGER)


def _common_multiple(steps: list[float]) -> Part:
    if not steps:
        return {}
    exact = [Fraction(str(step)) for step in steps]
    step = Fraction(math.lcm(*(each.numerator for each in exact)), math.gcd(*(each.denominator for each in exact)))
    return {"multipleOf": _as_number(step)}


def constants(document: Document, branch: Branch, kind: str) -> list[Any] | None:
    """Returns the values of a type that `branch` allows, or None if they are not limited to a list."""
    if (scalars := scalars_of(branch.constraints)) is not None:
        document.spend(len(scalars) // 10)
        values = [value for of_kind, value in scalars if of_kind == kind]
    elif kind in ("null", "boolean"):
        values = [None] if kind == "null" else [True, False]
    else:
        return None
    return _admitted(document, branch, kind, values)


def _admitted(document: Document, branch: Branch, kind: str, values: list[Any]) -> list[Any]:
    """Returns those of `values`, which are all of one type, that satisfy `branch`."""
    document.spend()
    parts, scalars = branch.constraints, scalars_of(branch.constraints)
    values = [value for value in values if scalars is None or (kind, value) in scalars]
    if not values or kind not in types_of(parts):
        return []
    if kind == "number":
        values = [value for value in values if _admits_number(parts, value)]
    elif kind == "string":
        values = _admitted_strings(document, parts, values)
    for other in branch.excluded:
        excluded = set(_admitted(document, other, kind, values))
        values = [value for value in values if value not in excluded]
    return values


def _admits_number(parts: Parts, value: float) -> bool:
    steps = values_of(parts, "multipleOf") + [1] * is_integer(parts)
    is_within = all(holds(value, bound) for key, holds in _BOUNDS.items() for bound in values_of(parts, key))
    return is_within and all(Fraction(str(value)) % Fraction(str(step)) == 0 for step in steps)


def _admitted_strings(document: Document, parts: Parts, values: list[str]) -> list[str]:
    least, most = count_range(parts, "Length")
    values = [value for value in values if least <= len(value) and (most is None or len(value) <= most)]
    for condition in _conditions(document, parts):
        values = [value for value in values if satisfies(document, value, condition)]
    return values


def satisfies(document: Document, text: str, condition: Part) -> bool:
    """Tells whether `text` has the pattern or the format that `condition` gives."""
    document.spend(5 + len(text) // 10)
    if (answer := probes.accepts({"type": "string"} | condition, text)) is None:
        document.give_up(f"{checks.quoted(condition)} on a constant")
    return answer is not False


def constant_shapes(document: Document, values: list[Any]) -> list[Part]:
    """Returns the plain schema of these constants, or nothing if there are none."""
    if any(type(value) is int and abs(value) > MAX_EXACT_INTEGER for value in values):
        document.give_up("an integer beyond 2**53 in a const or enum, which would be rounded (use a string)")
        return [{"type": "number" if float in map(type, values) else "integer"}]
    return [{"enum": values}] if values else []
