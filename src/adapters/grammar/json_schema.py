"""Restating a JSON schema in terms that llguidance takes, and enforces without fault."""

import decimal
import math
from typing import Any

_Schema = dict[str, Any]
_DATA = ("const", "enum", "default", "examples", "dependentRequired", "required")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_ANNOTATIONS = {"title", "description", "$comment", "default", "examples"}
_ONLY_FOR = {
    "array": ("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    "object": (
        "propertyNames",
        "dependencies",
        "dependentRequired",
        "dependentSchemas",
        "unevaluatedProperties",
    ),
}
# llguidance reads a bound as a double, exactly only to 15 digits, and its whole part as an int64.
_LARGEST = 9_223_372_036_854_000_000
_UPWARD = decimal.Context(prec=15, rounding=decimal.ROUND_CEILING)
_NEAREST_ZERO = 1e-15


def restated(schema: Any) -> Any:
    """Whatever is valid under the result is valid under `schema`. May raise `ValueError`."""
    if isinstance(schema, list):
        return [restated(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = {}
    for key, value in schema.items():
        if restricts_nothing(key, schema):
            continue
        if key in _BY_NAME and isinstance(value, dict):
            result[key] = {name: restated(part) for name, part in value.items()}
        else:
            result[key] = value if key in _DATA else restated(value)
    # llguidance counts a key each time that it is written.
    least, required = result.get("minProperties"), result.get("required")
    if isinstance(least, int) and least > 1 + (len(required) if isinstance(required, list) else 0):
        raise ValueError(
            "minProperties may exceed the number of required properties by one at most"
        )
    if "minimum" not in result or result["minimum"] != result.get("maximum"):
        _close_bound(result, "minimum", "exclusiveMinimum", 1)
        _close_bound(result, "maximum", "exclusiveMaximum", -1)
    return result


def restricts_nothing(key: str, schema: _Schema) -> bool:
    value, types = schema[key], schema.get("type")
    for kind, keys in _ONLY_FOR.items():
        if key in keys and isinstance(types, str | list) and kind not in types:
            return True
    match key:
        case "uniqueItems":
            return value is False or schema.get("maxItems") in (0, 1)
        case "propertyNames":
            return _allows_all(value, {"type": "string", "minLength": 0})
        case "unevaluatedItems" | "unevaluatedProperties":
            return _allows_all(value)
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return isinstance(value, dict) and all(
                part == [] or _allows_all(part) for part in value.values()
            )
        case "contains" | "minContains" | "maxContains":
            optional = schema.get("minContains") == 0 and "maxContains" not in schema
            return optional or "contains" not in schema
        case "if" | "then" | "else":
            branches = (schema.get(name, True) for name in ("then", "else"))
            return "if" not in schema or all(map(_allows_all, branches))
        case "not":
            return value is False
    return False


def _allows_all(schema: object, given: _Schema | None = None) -> bool:
    if not isinstance(schema, dict):
        return schema is True
    return all(item[0] in _ANNOTATIONS or item in (given or {}).items() for item in schema.items())


def _close_bound(schema: _Schema, inclusive: str, exclusive: str, inward: int) -> None:
    """Leaves one inclusive bound, which llguidance reads exactly.

    llguidance lets some exclusive bounds through, and a reader rounds 1.00000000000000001 to 1.
    """
    if schema.get(exclusive) is True and inclusive in schema:  # as draft 4 has it
        schema[exclusive] = schema.pop(inclusive)
    bounds = []
    for key in (inclusive, exclusive):
        if type(schema.get(key)) in (int, float):
            given, strict = inward * schema.pop(key), key == exclusive
            bounds.append(
                _step_from_zero(schema) if strict and not given else _above(given, strict)
            )
    if bounds:
        schema[inclusive] = inward * max(bounds)


def _above(bound: float, strict: bool) -> float:
    bound = min(max(bound, -_LARGEST), 1e300)
    if abs(bound) >= 1e15:
        whole = math.floor(bound) + 1 if strict else math.ceil(bound)
        if float(whole) >= whole:
            return int(float(whole))
        return int(math.nextafter(whole, math.inf))
    exact = decimal.Decimal(repr(bound))
    nearest = _UPWARD.next_plus(exact) if strict else _UPWARD.plus(exact)
    return int(nearest) if nearest == int(nearest) else float(nearest)


def _step_from_zero(schema: _Schema) -> float:
    """Not the next double, or a model that wants 0 would write hundreds of zeros."""
    others = (schema.get(key) for key in ("minimum", "maximum", "exclusiveMaximum"))
    sizes = [abs(other) for other in others if isinstance(other, float) and other]
    return min([_NEAREST_ZERO, *(size / 1000 for size in sizes)])
