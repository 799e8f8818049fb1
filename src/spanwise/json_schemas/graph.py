"""Simplifies the schema of every value in a document, drops what can never be finished, and writes out the rest."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.json_schemas.branches import Branches
from spanwise.json_schemas.document import Document
from spanwise.json_schemas.keywords import AllOf, Part, Schema
from spanwise.json_schemas.shapes import Shapes

MAX_NESTING = 16  # deeper values go to $defs, since llguidance's JSON parser stops at 128 levels


@dataclass(eq=False)
class Node:
    """The schema of one value: any of `shapes`, whose subschemas are nodes, or anything at all if that is None."""

    schemas: AllOf
    shapes: list[Part] | None = None
    is_finite: bool = False
    """Whether some value of finite size satisfies the node."""
    users: list["Node"] = field(default_factory=list)


def plain_schema(document: Document) -> Part:
    """Returns the document as one schema that llguidance compiles, or raises if no value satisfies it."""
    nodes = _nodes(document)
    _mark_finite(nodes)
    if not nodes[0].is_finite:
        message = f"{document.field} is unsatisfiable: no value meets all that it requires. Correct the schema."
        raise InvalidInputError(message, document.field)
    for node in nodes:
        node.shapes = node.shapes and [_pruned(shape) for shape in node.shapes if _can_finish(shape)]
    return _Writer(nodes[0]).document()


def _nodes(document: Document) -> list[Node]:
    """Returns a node for each set of schemas that applies to some value, with the root first."""
    branches = Branches(document)
    shapes, nodes, known = Shapes(branches), list[Node](), dict[tuple[int, ...], Node]()

    def node_of(schemas: AllOf) -> Node:
        document.spend()
        schemas = branches.canonical(schemas)
        if (key := tuple(map(id, schemas))) not in known:
            nodes.append(known.setdefault(key, Node(schemas)))
        return known[key]

    node_of((document.root,))
    for node in nodes:  # the list grows meanwhile, so depth takes no recursion
        if (found := shapes.of(node.schemas)) is not None:
            node.shapes = [_mapped(shape, node_of) for shape in found]
            for child in set(_children(node)):
                child.users.append(node)
    return nodes


def _mapped(shape: Part, change: Callable[[Any], Any]) -> Part:
    """Returns a copy of `shape` with `change` applied to each subschema."""
    mapped = dict(shape)
    for keyword, value in shape.items():
        if keyword in ("properties", "patternProperties"):
            mapped[keyword] = {name: change(each) for name, each in value.items()}
        elif keyword in ("prefixItems", "anyOf"):
            mapped[keyword] = list(map(change, value))
        elif keyword in ("items", "additionalProperties"):
            mapped[keyword] = change(value)
    return mapped


def _children(node: Node) -> Iterator[Node]:
    for shape in node.shapes or ():
        found: list[Node] = []
        _mapped(shape, found.append)
        yield from found


def _mark_finite(nodes: list[Node]) -> None:
    """Works up from the leaves, so an object that requires another of its kind, without end, is never marked."""
    pending = dict.fromkeys(nodes)
    while pending:
        node, _ = pending.popitem()
        if not node.is_finite and (node.shapes is None or any(map(_can_finish, node.shapes))):
            node.is_finite = True
            pending.update(dict.fromkeys(node.users))


def _can_finish(shape: Part) -> bool:
    """Whether a value of finite size has this shape, going by the nodes that are marked so far."""
    if "anyOf" in shape:
        return any(option.is_finite for option in shape["anyOf"])
    if shape.get("type") == "array":
        items = [*shape.get("prefixItems", ()), shape["items"]]
        return all(item.is_finite for item in items[: shape.get("minItems", 0)])
    if shape.get("type") == "object":
        listed = {name for name, value in shape["properties"].items() if value.is_finite}
        others = [*shape["patternProperties"].values(), shape["additionalProperties"]]
        has_enough = len(listed) >= shape.get("minProperties", 0) or any(value.is_finite for value in others)
        return has_enough and listed.issuperset(shape["required"])
    return True


def _pruned(shape: Part) -> Part:
    """Returns `shape` without the keywords that say nothing."""
    if "anyOf" in shape:
        return {"anyOf": [option for option in shape["anyOf"] if option.is_finite]}
    shape = dict(shape)
    if shape.get("type") == "array" and shape["items"].shapes is None:
        del shape["items"]
    if shape.get("type") != "object":
        return shape
    other = shape["additionalProperties"]
    if not other.is_finite:
        shape["patternProperties"] = {
            key: value for key, value in shape["patternProperties"].items() if value.is_finite
        }
    if not other.is_finite and not shape["patternProperties"]:
        shape["properties"] = {name: value for name, value in shape["properties"].items() if value.is_finite}
        if shape.get("maxProperties", -1) >= len(shape["properties"]):
            del shape["maxProperties"]
    if other.shapes is None and not shape["properties"] and not shape["patternProperties"]:
        del shape["additionalProperties"]
    return {keyword: value for keyword, value in shape.items() if value not in ({}, [])}


class _Writer:
    """Writes each node in place, unless it is used twice or lies too deep."""

    def __init__(self, root: Node) -> None:
        self._root, self._uses, self._defined, self._names = root, Counter([root]), list[Node](), dict[Node, str]()
        pending = [root]
        while pending:
            for child in _children(pending.pop()):
                self._uses[child] += 1
                pending += [child] if self._uses[child] == 1 else []

    def document(self) -> Part:
        root = self._body(self._root, 0)
        definitions = {self._names[node]: self._body(node, 0) for node in self._defined}  # which grows meanwhile
        return root | ({"$defs": definitions} if definitions else {})

    def _body(self, node: Node, depth: int) -> Part:
        options = [_mapped(shape, lambda child: self._use(child, depth + 1)) for shape in node.shapes or ()]
        return {"anyOf": options} if len(options) > 1 else options[0] if options else {}

    def _use(self, node: Node, depth: int) -> Schema:
        if not node.is_finite or node.shapes is None:
            return node.is_finite
        if node is self._root:
            return {"$ref": "#"}
        is_bare = len(node.shapes) == 1 and node.shapes[0].keys() == {"type"}
        if is_bare or (self._uses[node] == 1 and depth < MAX_NESTING):
            return self._body(node, depth)
        if node not in self._names:
            self._names[node] = str(len(self._defined))
            self._defined.append(node)
        return {"$ref": f"#/$defs/{self._names[node]}"}
