"""One schema that is being simplified: its references, and what becomes of the parts that cannot be enforced."""

import re
import time
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from spanwise.core.errors import InvalidInputError
from spanwise.json_schemas.keywords import DATA, NAMED_SCHEMAS, Part, Schema, modernised
from spanwise.utils import checks, preparation

MAX_STEPS = 1_000_000  # this bounds the memory
MAX_SECONDS, HEAVY_SECONDS = 10, 0.05
ROOT_URI = "https://schemas.invalid/"  # relative ids need a base, and nothing is ever fetched


class Document:
    """A root schema, from the request's `field`. It resolves references, and bounds the work of simplifying."""

    def __init__(self, field: str, root: Part, strict: bool) -> None:
        self.field, self.root, self._strict = field, root, strict
        self.relaxed: dict[str, None] = {}
        """The constraints that were left out, in order."""
        self._steps, self._began = 0, time.thread_time()
        self._read: dict[int, tuple[Part, Part]] = {}
        self._named: dict[str, Part] = {ROOT_URI: root}
        self._targets: dict[int, str] = {}
        """The absolute URI of each `$ref`, by the id of the schema that has it."""
        try:
            self._index()
        except ValueError as error:
            raise InvalidInputError(
                f"{field} has a malformed $id or $ref ({checks.quoted(str(error))}): correct it.", field
            ) from None
        if "x-guidance" in root:
            self.give_up("x-guidance (use whitespace_pattern)")

    def read(self, schema: Part) -> Part:
        """Returns the schema's own constraints in the keywords of draft 2020-12, and the same object each time."""
        if id(schema) not in self._read:
            self._read[id(schema)] = schema, modernised(self.field, schema)  # holding it keeps its id taken
        return self._read[id(schema)][1]

    def target(self, schema: Part) -> Schema:
        """Returns what the `$ref` of `schema` points to."""
        uri = self._targets.get(id(schema), "")
        resource, fragment = urldefrag(uri)
        found = _at_pointer(self._named.get(resource), fragment) if fragment[:1] in ("", "/") else self._named.get(uri)
        if isinstance(found, dict | bool):
            return found
        self.give_up(f"the $ref {checks.quoted(schema['$ref'])}, which is not in the schema")
        return True

    def give_up(self, constraint: str) -> None:
        """Refuses a strict schema. If this returns, the caller goes on without the constraint."""
        if self._strict:
            message = f"{self.field} has a constraint that cannot be enforced: {constraint}. Leave it out."
            raise InvalidInputError(message, self.field)
        self.relaxed[constraint] = None

    def spend(self, steps: int = 1) -> None:
        """Counts work, which alternatives can multiply far beyond a schema's length."""
        self._steps, seconds = self._steps + steps, time.thread_time() - self._began
        if self._steps > MAX_STEPS or seconds > MAX_SECONDS:
            raise InvalidInputError(f"{self.field} has too many parts or combinations: send a simpler one.", self.field)
        if seconds > HEAVY_SECONDS:
            preparation.mark_heavy()

    def _index(self) -> None:
        """Finds every id, anchor and reference. Unknown keywords are searched too, since a pointer may lead there."""
        draft = str(self.root.get("$schema"))
        id_keyword, refs_hide_ids = "id" if "draft-04" in draft else "$id", "draft-0" in draft
        pending: list[tuple[Any, str]] = [(self.root, ROOT_URI)]
        while pending:
            value, base = pending.pop()
            if isinstance(value, list):
                pending += [(item, base) for item in value]
            elif isinstance(value, dict):
                is_hidden = refs_hide_ids and "$ref" in value and value is not self.root
                base = self._register(value, base, None if is_hidden else value.get(id_keyword))
                for keyword, item in value.items():
                    if keyword not in DATA:
                        is_named = keyword in NAMED_SCHEMAS and isinstance(item, dict)
                        pending.append((list(item.values()) if is_named else item, base))

    def _register(self, schema: Part, base: str, own_id: Any) -> str:
        """Returns the base URI within `schema`."""
        if isinstance(own_id, str):
            uri = _joined(base, own_id)
            self._named.setdefault(uri.removesuffix("#"), schema)
            base = urldefrag(uri).url
        if isinstance(anchor := schema.get("$anchor"), str):
            self._named[f"{base}#{anchor}"] = schema
        if isinstance(reference := schema.get("$ref"), str):
            self._targets[id(schema)] = _joined(base, reference)
        return base


def _joined(base: str, reference: str) -> str:
    return base + reference if reference.startswith("#") else urljoin(base, reference)  # urljoin knows no URN


def _at_pointer(value: Any, pointer: str) -> Any:
    for step in unquote(pointer).split("/")[1:]:
        if isinstance(value, list) and re.fullmatch("[0-9]{1,9}", step) and int(step) < len(value):
            value = value[int(step)]
        else:
            value = value.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(value, dict) else None
    return value
