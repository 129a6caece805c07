"""A tool that a model may call, and what its schema says of each argument."""

import functools
import json
import re
from collections.abc import Mapping
from urllib.parse import unquote

import attrs

from ..checks import brief
from ..errors import RequestError
from ..requests.structured import MAX_STRUCTURE_LENGTH, StructuredOutputsParams
from .markers import NAME_PATTERN
from .messages import as_text

Schema = dict[str, object]
INPUT = "input"
"""The one argument of a custom tool."""
ALL_TYPES = frozenset(("string", "number", "integer", "boolean", "null", "array", "object"))
_TYPE_NAMES = {
    str: "string",
    float: "number",
    int: "integer",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}


@attrs.frozen(slots=False)
class Tool:
    name: str
    parameters: str
    """A JSON schema."""
    strict: bool = False
    """Whether a schema that cannot be enforced in full is refused."""
    grammar: StructuredOutputsParams | None = None
    """What a custom tool's `INPUT` must match."""

    @classmethod
    def of(
        cls, function: Mapping[str, object], grammar: StructuredOutputsParams | None = None
    ) -> "Tool":
        """From the `function` of one of OpenAI's tools."""
        name, schema = function.get("name"), function.get("parameters") or {"properties": {}}
        if not (
            isinstance(name, str) and re.fullmatch(NAME_PATTERN, name) and name == name.strip()
        ):
            raise RequestError(
                f"tools: {brief(name)} is no name for a tool. Use up to 256 characters, with no "
                "brackets, quotes or backslashes."
            )
        if not isinstance(schema, Mapping):
            raise RequestError(f"tools: the parameters of {name} must be a JSON schema's object.")
        if len(text := as_text(dict(schema))) > MAX_STRUCTURE_LENGTH:
            raise RequestError(
                f"tools: the schema of {name} has {len(text)} characters, and the limit is "
                f"{MAX_STRUCTURE_LENGTH}. Shorten it."
            )
        return cls(name, text, function.get("strict") is True, grammar)

    @functools.cached_property
    def schema(self) -> Schema:
        schema: Schema = json.loads(self.parameters)
        return schema

    def resolve(self, reference: object) -> object:
        """The part of the schema that a `$ref` names, or None."""
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return None
        part: object = self.schema
        for step in unquote(reference).split("/")[1:]:
            if isinstance(part, list):
                part = {str(place): item for place, item in enumerate(part)}
            step = step.replace("~1", "/").replace("~0", "~")
            part = part.get(step) if isinstance(part, dict) else None
        return part

    def branches(self, schema: object) -> list[Schema]:
        """The alternatives that references and unions come down to."""
        found: list[Schema] = []
        waiting, seen = [schema], set()
        while waiting:
            if (part := waiting.pop()) is False or id(part) in seen:
                continue
            seen.add(id(part))
            part = part if isinstance(part, dict) else {}
            union, joint = part.get("anyOf") or part.get("oneOf"), part.get("allOf")
            if (target := self.resolve(part.get("$ref"))) is not None:
                waiting.append(target)
            elif part.keys() & {"$ref", "type", "properties", "enum", "const"}:
                found.append(part)
            elif isinstance(union, list):
                waiting += reversed(union)
            elif isinstance(joint, list) and len(joint) == 1:
                waiting += joint
            else:
                found.append(part)
        return found

    @functools.cached_property
    def arguments(self) -> Schema:
        """The schema of the arguments together, if it comes down to one object."""
        branches = self.branches(self.schema)
        return branches[0] if len(branches) == 1 else {}

    def argument_types(self, key: str) -> frozenset[str]:
        schema = properties(self.arguments).get(key, self.arguments.get("additionalProperties"))
        return frozenset().union(*map(types, self.branches(schema)))


def properties(schema: Schema) -> Schema:
    return listed if isinstance(listed := schema.get("properties"), dict) else {}


def constants(schema: Schema) -> list[object] | None:
    """The only values that it allows, if it lists them."""
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(listed, list):
        return None
    allowed = _named_types(schema) or ALL_TYPES
    return [value for value in listed if type_of(value) in allowed]


def types(schema: Schema) -> frozenset[str]:
    """Where it names none, those that its keywords are meant for."""
    if (listed := constants(schema)) is not None:
        return frozenset(map(type_of, listed))
    implied = {"object"} if "properties" in schema else {"array"} if "items" in schema else None
    return _named_types(schema) or frozenset(implied or ALL_TYPES)


def type_of(value: object) -> str:
    return _TYPE_NAMES[type(value)]


def _named_types(schema: Schema) -> frozenset[str]:
    named = schema.get("type")
    found = {kind for kind in ALL_TYPES if kind in (named if isinstance(named, list) else [named])}
    return frozenset(found | {"integer"} if "number" in found else found)
