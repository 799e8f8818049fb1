"""Reads `propertyNames`, which llguidance lacks, as a list of keys or as a pattern."""

from dataclasses import dataclass

from spanwise.json_schemas.branches import Branch, Branches, Parts, types_of, values_of
from spanwise.json_schemas.document import Document
from spanwise.json_schemas.formats import FORMATS, KEY_PATTERNS
from spanwise.json_schemas.patterns import with_length
from spanwise.json_schemas.scalars import constants, count_range, enforceable_patterns
from spanwise.utils import checks


@dataclass
class Keys:
    """The keys that an object may have."""

    document: Document
    options: list[Branch]
    names: list[str] | None
    """Every allowed key, or None if they are not a list of constants."""

    def admit(self, name: str) -> bool:
        if self.options == [Branch()]:
            return True
        named = Branch(({"enum": {("string", name): None}},))
        return any(constants(self.document, named & option, "string") for option in self.options)

    def pattern(self, *also: str) -> str | None:
        """Returns the one pattern of the keys that have the patterns `also`, or None if any key will do."""
        if len(self.options) > 1 or self.options[0].excluded:
            self.document.give_up("propertyNames with anyOf, oneOf, not or if")
            return Keys(self.document, [Branch()], None).pattern(*also)
        parts = self.options[0].parts
        given = values_of(parts, "pattern") or self._format_patterns(parts)  # beside a format, a pattern spells it out
        patterns = list({each: None for one in (*also, *given) for each in enforceable_patterns(self.document, one)})
        least, most = count_range(parts, "Length")
        if not least and most is None:
            whole = patterns[0] if patterns else None
        elif most is not None and least > most:
            return r"[^\s\S]"
        else:
            whole = with_length(patterns[0] if patterns else r"^[\s\S]*$", least, most)
        if len(patterns) > 1 or (patterns and whole is None):
            self.document.give_up(f"keys that must have the pattern {checks.quoted(patterns[0])} and meet another rule")
            return patterns[0]
        return whole

    def _format_patterns(self, parts: Parts) -> list[str]:
        found = []
        for name in values_of(parts, "format"):
            keywords = {"pattern": KEY_PATTERNS[name]} if name in KEY_PATTERNS else FORMATS.get(name, {"format": name})
            if "format" in keywords:
                self.document.give_up(f"propertyNames with the format {checks.quoted(name)}")
            found += values_of((keywords,), "pattern")
        return found


def allowed_keys(branches: Branches, parts: Parts) -> Keys:
    """Returns the keys that the `propertyNames` of all `parts` allow."""
    options = [each for each in branches.of(values_of(parts, "propertyNames")) if "string" in types_of(each.parts)]
    listed = [constants(branches.document, option, "string") for option in options]
    return Keys(
        branches.document, options, None if None in listed else [name for each in listed for name in each or ()]
    )
