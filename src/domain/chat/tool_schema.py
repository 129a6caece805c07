"""The structures that make a model call a tool, or let it."""

from collections.abc import Collection, Iterable, Mapping

import attrs

from ..requests.structured import StructuredOutputsParams
from .tool_calls import CallFormat

JsonObject = dict[str, object]
_NO_ARGUMENTS: JsonObject = {"type": "object", "properties": {}, "additionalProperties": False}


@attrs.frozen(kw_only=True)
class StructureOrCalls(StructuredOutputsParams):
    """The answer has the structure, or else it is calls in the model's own format."""

    form: CallFormat
    call_schema: str
    several: bool


@attrs.frozen(kw_only=True)
class ProseAndCalls(StructuredOutputsParams):
    """The answer is any text, and each call in it fits `json`."""

    form: CallFormat


def calls_schema(
    functions: Iterable[tuple[str, JsonObject | None]],
    *,
    several: bool = False,
    keys: Collection[str] = ("arguments",),
) -> JsonObject:
    """A call of one of the functions, each a name and its parameters, or a list of calls."""
    definitions, calls = {}, []
    for index, (name, given) in enumerate(functions):
        home = f"#/$defs/{index}"
        parameters: JsonObject = {"type": "object"} | (given or _NO_ARGUMENTS)
        parameters.pop("$id", None)  # it would change what "#" means
        definitions[str(index)] = _moved(parameters, home)
        calls += [_closed({"name": {"const": name}, key: {"$ref": home}}) for key in keys]
    call: JsonObject = {"anyOf": calls}
    root: JsonObject = {"type": "array", "items": call, "minItems": 1} if several else call
    return root | {"$defs": definitions}


def _closed(properties: Mapping[str, object]) -> JsonObject:
    return _NO_ARGUMENTS | {"properties": properties, "required": list(properties)}


def _moved(schema: object, home: str) -> object:
    """A copy whose references to its own parts still hold once it stands at `home`."""
    if isinstance(schema, list):
        return [_moved(item, home) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, home) for key, value in schema.items()}
    if isinstance(target := moved.get("$ref"), str) and target.partition("/")[0] == "#":
        moved["$ref"] = home + target[1:]
    return moved
