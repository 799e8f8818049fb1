"""Makes JSON schemas of bodies and replies, in which a field's docstring is its description.

Pydantic's `use_attribute_docstrings` would parse the source at import, once for each class.
"""

import ast
import functools
import inspect
import sys
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from pydantic import AliasChoices, BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from spanwise.pooling_params import PoolingParams
from spanwise.sampling_params import SamplingParams
from spanwise.server.openai.protocol import ChatBody
from spanwise.steering import Steering

SCHEMA_PATH = "#/components/schemas/{model}"
NAMESAKES = (ChatBody, SamplingParams, PoolingParams, Steering)
"""A field that has no text of its own takes that of the field with its name in the first of these that has one."""


def reference_to(model: type[BaseModel]) -> dict[str, Any]:
    return {"$ref": SCHEMA_PATH.format(model=model.__name__)}


def schemas_of(models: Iterable[type[BaseModel]]) -> dict[str, Any]:
    """The schemas of these models and of those within them, by name."""
    _, found = models_json_schema(
        [(model, "validation") for model in dict.fromkeys(models)],
        ref_template=SCHEMA_PATH,
        schema_generator=_DescribedSchema,
    )
    return dict(found["$defs"])


class _DescribedSchema(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # it would only repeat the name

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        result, model = super().model_schema(schema), schema["cls"]
        for name, field in model.model_fields.items():
            described = result["properties"][name]
            texts = [_docstring(model, name), described.get("description")]
            if not any(texts):
                texts = [_namesake_docstring(name)]
            if isinstance(aliases := field.validation_alias, AliasChoices):
                texts.append(f"Also named {' or '.join(f'`{alias}`' for alias in aliases.choices[1:])}.")
            described["description"] = " ".join(filter(None, texts))
        return result

    def dataclass_schema(self, schema: core_schema.DataclassSchema) -> JsonSchemaValue:
        result = super().dataclass_schema(schema)
        for name, described in result["properties"].items():
            described["description"] = _docstring(schema["cls"], name) or ""
        return result


def _namesake_docstring(name: str) -> str | None:
    return next(filter(None, (_docstring(other, name) for other in NAMESAKES)), None)


def _docstring(model: type, name: str) -> str | None:
    """The docstring of a field, from the class that declares it."""
    owner = next((base for base in model.__mro__ if name in inspect.get_annotations(base)), None)
    return None if owner is None else _field_docstrings(owner.__module__).get((owner.__name__, name))


@functools.cache
def _field_docstrings(module: str) -> dict[tuple[str, str], str]:
    """A module's field docstrings, by the names of the class and the field."""
    found = {}
    for node in ast.parse(inspect.getsource(sys.modules[module])).body:
        if isinstance(node, ast.ClassDef):
            for pair in pairwise(node.body):
                match pair:
                    case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                        found[node.name, name] = inspect.cleandoc(text)
    return found
