"""The JSON schema that makes a model call a tool."""

from collections.abc import Sequence

from ..openai.schema import Function, JsonObject

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def calls_schema(functions: Sequence[Function], *, several: bool) -> JsonObject:
    """A call of one of the functions or, if `several`, a list of calls."""
    definitions, calls = {}, []
    for index, function in enumerate(functions):
        home = f"#/$defs/{index}"
        parameters = {"type": "object"} | (function.parameters or _NO_ARGUMENTS)
        parameters.pop("$id", None)  # it would change what "#" means
        definitions[str(index)] = _moved(parameters, home)
        calls.append(
            {
                "type": "object",
                "properties": {"name": {"const": function.name}, "arguments": {"$ref": home}},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
        )
    call = {"anyOf": calls}
    root: JsonObject = {"type": "array", "items": call, "minItems": 1} if several else call
    return root | {"$defs": definitions}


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
