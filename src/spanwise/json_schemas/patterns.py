"""Rewrites the patterns of JavaScript and Python for llguidance, which has no look-around."""

import re
from typing import NamedTuple

_CLASS = r"\[(?:\\.|[^\\\]])*+\]"
_TOKEN = re.compile(rf"\\.|{_CLASS}|\(\?<?[=!]|\{{\d+(?:,\d*)?\}}|.", re.DOTALL)
_LOOKS = ("(?=", "(?!", "(?<=", "(?<!")
_ATOM = rf"(?:\\[^0-9A-Za-z]|\\[dDwWsSnrt]|{_CLASS}|[^\\\[().|*+?{{^$])"
_SPELLINGS = {"[^]": r"[\s\S]", r"\A": "^", r"\Z": "$", r"\z": "$", "{": r"\{"}
MAX_FORBIDDEN_PREFIX = 64


class Rewritten(NamedTuple):
    patterns: list[str]
    """A string must have a match of each."""
    is_exact: bool
    """If not, some assertions were left out, and the patterns allow more than the original."""


def respelled(pattern: str) -> str:
    """Respells for Rust's regex syntax what only JavaScript or Python reads, or what Rust reads differently."""
    return "".join(map(_respelled_token, _TOKEN.findall(pattern)))


def _respelled_token(token: str) -> str:
    if token.startswith("[") and token not in _SPELLINGS:
        return "[" + re.sub(r"\\.|\[", lambda found: r"\[" if found[0] == "[" else found[0], token[1:])
    return _SPELLINGS.get(token, token)


def without_look_around(pattern: str) -> Rewritten:
    """Makes a pattern of its own of each look-ahead that follows the opening `^`, and leaves out other assertions."""
    pieces = _pieces(pattern)
    leading = 0
    if pieces[:1] == ["^"] and "|" not in pieces:
        while leading + 1 < len(pieces) and pieces[leading + 1].startswith(("(?=", "(?!")):
            leading += 1
    conditions = [_condition(look) for look in pieces[1 : leading + 1]]
    rest = "".join(pieces[:1] + pieces[leading + 1 :])
    plain = _without_assertions(rest)
    return Rewritten([each for each in (plain, *conditions) if each and each != "^"], plain == rest and all(conditions))


def with_length(pattern: str, least: int, most: int | None) -> str | None:
    """Folds a range of lengths into a pattern that repeats one character class. Returns None for any other."""
    if found := re.fullmatch(rf"\^({_ATOM}|\.)([*+])\$", pattern):
        return f"^{found[1]}{{{max(least, int(found[2] == '+'))},{'' if most is None else most}}}$"
    return None


def _pieces(pattern: str) -> list[str]:
    """Splits a pattern into its outermost tokens and groups."""
    pieces: list[list[str]] = []
    depth = 0
    for token in _TOKEN.findall(pattern):
        if depth == 0:
            pieces.append([])
        pieces[-1].append(token)
        depth = max(0, depth + token.startswith("(") - (token == ")"))
    return list(map("".join, pieces))


def _without_assertions(pattern: str) -> str:
    kept, skipped_depth = [], 0
    for token in _TOKEN.findall(pattern):
        if skipped_depth or token in _LOOKS:
            skipped_depth += token.startswith("(") - (token == ")")
        elif token not in (r"\b", r"\B"):
            kept.append(token)
    return "".join(kept)


def _condition(look: str) -> str | None:
    """Returns a pattern for the strings at whose start a look-ahead holds, or None if it has no simple one."""
    body = look[3:-1].removeprefix("^")
    if _without_assertions(body) != body:
        return None
    return f"^(?:{body})" if look.startswith("(?=") else _complement(body)


def _complement(body: str) -> str | None:
    """Returns a pattern for the strings that do not start with a match of `body`, if it has a common form."""
    if found := re.fullmatch(rf"({_ATOM})\*\$", body):  # as in (?!\s*$): something else must come
        return _other_than(found[1])
    if found := re.fullmatch(rf"\.\*({_ATOM})(\1)?", body):  # as in (?!.*\.\.): it never comes, or never twice running
        other = _other_than(found[1])
        return f"^(?:{found[1]}?{other})*{found[1]}?$" if found[2] else f"^{other}*$"
    if len(body) <= MAX_FORBIDDEN_PREFIX and (found := re.fullmatch(rf"({_ATOM}+)(\$)?", body)):  # as in (?!admin)
        atoms = re.findall(_ATOM, found[1])
        options = [f"^{''.join(atoms[:at])}{end}" for at, atom in enumerate(atoms) for end in ("$", _other_than(atom))]
        return "|".join(options + [rf"^{found[1]}[\s\S]"] * bool(found[2]))
    return None


def _other_than(atom: str) -> str:
    """Returns the class of all the characters that `atom`, a character or a class, does not match."""
    if atom.startswith("[^"):
        return "[" + re.sub(r"^\^", r"\\^", atom[2:])
    return f"[^{atom[1:]}" if atom.startswith("[") else f"[^{re.escape(atom) if len(atom) == 1 else atom}]"
