"""Schemas as libraries and older drafts write them, followed through llguidance's masks."""

import datetime
import json
import re
import uuid
from decimal import Decimal
from pathlib import Path
from random import Random
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field, TypeAdapter

from spanwise import InvalidInputError
from spanwise.json_schemas import document, simplified_schema
from spanwise.json_schemas.formats import FORMATS
from spanwise.readouts.matchers import new_matcher
from spanwise.utils.logs import warn_once
from tests.json_schemas.walks import BYTES, can_write, compiled, random_texts

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
ID = "123e4567-e89b-42d3-a456-426614174000"


def an_object(properties=None, **keywords):
    return {"type": "object"} | ({} if properties is None else {"properties": properties}) | keywords


def matching(pattern, **keywords):
    return STRING | {"pattern": pattern} | keywords


A, B = an_object({"a": INTEGER}, required=["a"]), an_object({"b": INTEGER}, required=["b"])


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    friend: Annotated["Cat | Dog", Field(discriminator="kind")] | None = None


def assert_allows_only(schema, good, bad):
    """Also that no walk is stuck, and that simplifying again changes nothing. Returns the texts of the walks."""
    matcher, simplified = compiled(schema), simplified_schema("json", schema, strict=True)
    assert [value for value in good + bad if can_write(matcher, value)] == good
    assert simplified_schema("json", simplified, strict=True) == simplified
    return random_texts(matcher, Random(0), 4, 100)


@pytest.mark.parametrize(
    ("annotation", "good", "bad"),
    [
        (Cat, [{}, {"kind": "cat", "lives": 1}], [{"lives": 1, "age": 2}]),
        (Dog, [{"friend": {"kind": "dog", "friend": {"kind": "cat"}}}], [{"friend": {}}, {"friend": {"kind": "cow"}}]),
        (Path, ["/a b"], [1]),
        (pydantic.SecretStr, ["x"], [1]),
        (bytes, ["x"], [1]),
        (pydantic.UUID4, [ID], [ID.replace("-42", "-12")]),
        (tuple[int, str], [[1, "a"]], [[1], [1, "a", 2]]),
        (set[Literal["a", "b", 1]], [[], ["b", 1, "a"]], [["a", "a"]]),
        (dict[str, Any], [{"any": [{"thing": 1}]}], [[]]),
        (dict[Literal["a", "b"], int], [{"b": 1}], [{"c": 1}]),
        (dict[uuid.UUID, int], [{ID: 1}], [{"c": 1}]),
        (dict[pydantic.constr(max_length=2), int], [{"ab": 1}], [{"abc": 1}]),
        (dict[pydantic.constr(pattern="^[a-c]+$", max_length=2), int], [{"ab": 1}], [{"abc": 1}, {"d": 1}, {"": 1}]),
        (pydantic.conint(gt=0, le=20, multiple_of=7), [7, 14], [0, 8, 21]),
        (pydantic.constr(pattern=r"^\d+$", max_length=2) | None, ["12", None], ["123", "a"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_pydantic_writes_gives_what_it_reads(annotation, good, bad):
    adapter = TypeAdapter(annotation)
    for text in assert_allows_only(adapter.json_schema(), good, bad):
        adapter.validate_json(text)


@pytest.mark.parametrize(
    ("annotation", "good"),
    [
        (Decimal, "1.50"),
        (pydantic.HttpUrl, "https://example.com/a?b=1"),
        (pydantic.FilePath, "a.txt"),
        (pydantic.Base64Bytes, "YQ=="),
        (datetime.datetime, "2020-01-02T03:04:05Z"),
        (datetime.timedelta, "P1DT2H"),
        (dict[datetime.date, int], {"2020-01-31": 1}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_types_that_pydantic_checks_further_than_their_schemas_say(annotation, good):
    assert_allows_only(TypeAdapter(annotation).json_schema(), [good], [[]])


CLOSING = {
    "no properties": (an_object(), [{"x": 1}], []),
    "only required": (an_object(required=["a"]), [{"a": 1, "x": 1}], [{}]),
    "empty properties": (an_object({}), [{}], [{"x": 1}]),
    "explicitly open": (A | {"additionalProperties": True}, [{"a": 1, "x": 1}], [{"x": 1}]),
    "required but unlisted": (A | {"required": ["a", "b"]}, [{"a": 1, "b": [2]}], [{"a": 1, "b": 1, "x": 1}]),
    "allOf": ({"allOf": [A, B]}, [{"a": 1, "b": 1}], [{"a": 1}, {"a": 1, "b": 1, "x": 1}]),
    "allOf with an open part": ({"allOf": [A, B | {"additionalProperties": True}]}, [{"a": 1, "b": 1, "x": 1}], []),
    "a reference, alone and with siblings": (
        an_object({"p": {"$ref": "#/$defs/A"}, "q": {"$ref": "#/$defs/A"} | B}, **{"$defs": {"A": A}}),
        [{"p": {"a": 1}, "q": {"a": 1, "b": 1}}],
        [{"p": {"a": 1, "b": 1}}, {"q": {"a": 1, "b": 1, "x": 1}}],
    ),
    "anyOf beside properties": (
        an_object({"n": INTEGER}, anyOf=[A, B]),
        [{"n": 1, "a": 1}, {"b": 1}],
        [{"n": 1}, {"a": 1, "x": 1}],
    ),
    "oneOf with no tag": ({"oneOf": [A, B]}, [{"a": 1}, {"b": 1}], [{"a": 1, "b": 1}]),
    "oneOf of required keys": (
        an_object({"a": INTEGER, "b": INTEGER}, oneOf=[{"required": ["a"]}, {"required": ["b"]}]),
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "unevaluatedProperties": ({"allOf": [A], "unevaluatedProperties": STRING}, [{"a": 1, "x": ""}], [{"a": 1, "x": 1}]),
    "patternProperties": (an_object(patternProperties={"^x-": INTEGER}), [{"x-a": 1}], [{"a": 1}, {"x-a": ""}]),
    "keys named as keywords": (
        an_object({"enum": {"$ref": "#/properties/$ref"}, "$ref": A}),
        [{"enum": {"a": 1}, "$ref": {"a": 1}}],
        [{"enum": 1}],
    ),
}
REWRITTEN = {
    "zod record": (an_object(propertyNames=STRING, additionalProperties=INTEGER), [{"x": 1}], [{"x": ""}]),
    "zod record by pattern": (an_object(propertyNames=matching("^x")), [{"xy": []}], [{"y": 1}]),
    "zod optional": ({"anyOf": [{"not": {}}, STRING]}, [""], [1]),
    "zod format": (matching("^[cC][0-9a-z]{6,}$", format="cuid"), ["c123456"], ["x"]),
    "zod int64": (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, [-(2**53), 0], [2**63]),
    "zod float64": ({"type": "number", "maximum": 1.7976931348623157e308}, [-1.5], [""]),
    "zod email": (
        matching(r"^(?!\.)(?!.*\.\.)([a-z.]*)[a-z]@([a-z]+\.)+[a-z]{2,}$", format="email"),
        ["a.b@c.de"],
        [".a@c.de", "a..b@c.de"],
    ),
    "pydantic 2.12 decimal": (matching(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), ["-.5", "1"], ["", "-.", "a"]),
    "password": (matching(r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d).{8,64}$"), ["aaaaaaA1"], ["aaaaaaa1", "aA1"]),
    "reserved word": (matching("^(?!root$)[a-z]+$"), ["roo", "roots", "a"], ["root"]),
    "JavaScript's and Python's syntax": (matching(r"\A[^][[a]{\Z"), ["\n[{"], ["ab{"]),
    "draft 3": (an_object({"a": INTEGER | {"required": True}}), [{"a": 1}], [{}]),
    "draft 4 bound": (INTEGER | {"minimum": 1, "exclusiveMinimum": True}, [2], [1]),
    "draft 7 tuple": ({"type": "array", "items": [STRING], "additionalItems": INTEGER}, [["", 1]], [[1], ["", ""]]),
    "nulls for unset keywords": (an_object({"a": STRING | {"enum": None}}, required=None), [{"a": ""}], [{"a": 1}]),
    "ids and anchors": (
        {"$id": "urn:a", "allOf": [{"$ref": "#a"}, {"$ref": "#/definitions/b~1"}]}
        | {"definitions": {"a": A | {"$anchor": "a"}, "b/": B}},
        [{"a": 1, "b": 1}],
        [{"a": 1}],
    ),
    "dependencies": (
        an_object({"a": INTEGER, "b": INTEGER}, dependencies={"a": ["b"]}),
        [{}, {"b": 1}, {"a": 1, "b": 1}],
        [{"a": 1}],
    ),
    "a dozen conditions": (
        an_object({"k": {"enum": list(range(13))}}, required=["k"])
        | {"allOf": [{"if": {"properties": {"k": {"const": k}}}, "then": B if k % 2 else A} for k in range(12)]},
        [{"k": 0, "a": 1}, {"k": 11, "b": 1}, {"k": 12}],
        [{"k": 0}, {"k": 1, "a": 1}],
    ),
    "titled constants": ({"oneOf": [{"const": k, "title": "T"} for k in range(1100)]}, [0, 1099], [1100]),
    "two of three keys": (
        an_object(dict.fromkeys("abc", INTEGER), minProperties=2, maxProperties=2),
        [{"a": 1, "c": 1}],
        [{"a": 1}, {"a": 1, "b": 1, "c": 1}],
    ),
}
DEAD_ENDS = {
    "a pattern of listed keys only": (A | {"patternProperties": {"^a$": INTEGER}}, [{"a": 1}], []),
    "an endless optional key": (
        an_object({"a": {"$ref": "#/$defs/A"}}, **{"$defs": {"A": A | {"properties": {"a": {"$ref": "#/$defs/A"}}}}}),
        [{}],
        [],
    ),
    "a missed multiple": (
        {"type": "array", "items": {"type": "number", "multipleOf": 0.3, "minimum": 0.31, "maximum": 0.61}},
        [[0.6]],
        [[0.3]],
    ),
    "a large step": (INTEGER | {"multipleOf": 123457, "minimum": 1, "maximum": 10**7}, [80 * 123457], [7]),
    "many optional keys": (an_object({f"k{at}": INTEGER for at in range(600)}), [{"k1": 1, "k599": 1}], []),
}
CASES = CLOSING | REWRITTEN | DEAD_ENDS


@pytest.mark.parametrize("name", CASES)
def test_a_schema_allows(name):
    assert_allows_only(*CASES[name])


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_compiles_and_can_be_finished(name):
    assert random_texts(compiled(STRING | {"format": name}), Random(0), 3, 400)


@pytest.mark.parametrize(
    ("schema", "cause", "good", "bad"),
    [
        ({"type": "array", "items": INTEGER, "uniqueItems": True}, "uniqueItems", [1, 2], [""]),
        ({"type": "array", "contains": INTEGER}, "contains", [1], {}),
        (STRING | {"format": "isbn", "maxLength": 1}, "'isbn'", "1", "12"),
        (matching(r"^a(?<!b)\b-$"), "look-around", "a-", "b-"),
        (matching(r"^(a)\1$"), "back-reference", "aa", 1),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf", 1.5, ""),
        (an_object(patternProperties={"a": INTEGER, "b": STRING}), "overlap", {"a": 1, "b": ""}, {"a": []}),
        (an_object(propertyNames={"format": "email"}), "propertyNames", {"a@b.c": 1}, 1),
        (an_object({f"k{at}": INTEGER for at in range(200)}, minProperties=1), "minProperties", {"k5": 1}, {"x": 1}),
        (an_object({"a": {"$ref": "other.json"}}), "other.json", {"a": 1}, {"b": 1}),
        ({"enum": [2**60 + 1]}, "rounded", 2**60 + 1, ""),
        ({"allOf": [{"anyOf": [{"minimum": 0}, {"maximum": -9}]} for _ in range(11)]} | INTEGER, "combin", 1, -1),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_enforced_is_refused_or_relaxed_with_one_line(caplog, schema, cause, good, bad):
    with pytest.raises(InvalidInputError, match=f"cannot be enforced.*{cause}") as refusal:
        simplified_schema("tools", schema, strict=True)
    assert refusal.value.field == "tools"
    warn_once.cache_clear()
    relaxed, _ = (simplified_schema("tools", schema, strict=False) for _ in range(2))
    (line,) = caplog.messages
    assert re.search(f"tools.*{cause}", line)
    assert_allows_only(relaxed, [good], [bad])


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (A | {"properties": {"a": {"$ref": "#"}}}, "unsatisfiable"),
        (A | {"properties": {"a": INTEGER | {"minimum": 2, "maximum": 1}}}, "unsatisfiable"),
        (A | {"required": ["b"], "additionalProperties": False}, "unsatisfiable"),
        (A | {"minProperties": 2, "additionalProperties": False}, "unsatisfiable"),
        ({"type": "array", "minItems": 1, "items": matching("^a$", minLength=2)}, "unsatisfiable"),
        ({"$ref": "#"}, "defined by itself"),
        ({"allOf": [{"$ref": "#"}]}, "defined by itself"),
        ({"$ref": "http://["}, "malformed"),
        (an_object({"a": {"type": "float"}}), "whose type is"),
        (an_object({"a": 5}), "whose properties is"),
        (INTEGER | {"multipleOf": 0}, "above 0"),
        (INTEGER | {"maximum": float("inf")}, "not valid JSON"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_malformed_or_unsatisfiable_schema_is_never_relaxed(schema, cause):
    with pytest.raises(InvalidInputError, match=cause):
        simplified_schema("tools", schema, strict=False)


def test_work_is_bounded(monkeypatch):
    monkeypatch.setattr(document, "MAX_STEPS", 100)
    with pytest.raises(InvalidInputError, match="too many parts"):
        simplified_schema("tools", an_object({f"bounded{at}": INTEGER for at in range(100)}), strict=False)


def test_a_result_is_the_callers_own_and_may_be_nested_under_an_id():
    given = Dog.model_json_schema()
    simplified_schema("tools", given, strict=True).clear()
    assert given == Dog.model_json_schema()
    chain = an_object({"next": {"$ref": "#"}})
    tools = {name: simplified_schema("tools", each, strict=True) for name, each in (("dog", given), ("chain", chain))}
    wrapper = an_object({name: {"$id": f"https://tools.invalid/{name}", **each} for name, each in tools.items()})
    good = {"dog": {"friend": {"kind": "dog", "friend": {"kind": "cat"}}}, "chain": {"next": {"next": {}}}}
    for text in assert_allows_only(wrapper, [good], [{"chain": {"next": {"dog": {}}}}]):
        jsonschema.validate(json.loads(text), wrapper)
    assert can_write(new_matcher(BYTES, f"start: %json {json.dumps(wrapper)}"), good)  # as a tool call's grammar has it


def test_a_long_chain_of_references_compiles():
    links = {f"d{at}": an_object({"a": {"$ref": f"#/$defs/d{at + 1}"}}) for at in range(150)}
    assert_allows_only({"$defs": links | {"d150": INTEGER}, "$ref": "#/$defs/d0"}, [{"a": {"a": {}}}], [{"a": 1}])


def test_min_properties_may_ask_for_keys_that_are_not_listed():
    assert_allows_only(an_object({}, minProperties=1), [{"x": 1}], [{}])
    assert_allows_only(A | {"minProperties": 2}, [{"a": 1, "x": 1}], [{"a": 1}])


@pytest.mark.parametrize(
    "use",
    [lambda ref: {"anyOf": [ref, {"type": "null"}]}, lambda ref: {"allOf": [ref], "description": "As in pydantic 1."}],
    ids=["optional", "described"],
)
def test_a_large_definition_is_written_once(use):
    fields = {f"k{at}": use({"$ref": "#/$defs/country"}) for at in range(20)}
    schema = an_object(fields) | {"$defs": {"country": {"enum": [f"c{at}" for at in range(200)]}}}
    assert json.dumps(simplified_schema("json", schema, strict=True)).count('"c199"') == 1
    assert_allows_only(schema, [{"k0": "c0", "k19": "c199"}], [{"k0": "c200"}])
