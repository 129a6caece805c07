"""Checks on the values that users type, with one wording for each kind of refusal."""

import difflib
import json
import math
import numbers
from collections.abc import Collection, Iterable, Mapping

from .errors import HexinferError, RequestError


def whole_number(
    name: str,
    value: object,
    low: int,
    high: int | None = None,
    error: type[HexinferError] = HexinferError,
) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if low <= number and (high is None or number <= high):
            return number
    bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise error(f"{name} must be a whole number {bounds}, not {brief(value)}.")


def real_number(
    name: str,
    value: object,
    low: float,
    high: float = math.inf,
    error: type[HexinferError] = HexinferError,
    *,
    above: bool = False,
) -> float:
    """A finite number within the bounds. `above` excludes `low` itself."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        huge = isinstance(value, int) and value.bit_length() > 1000
        number = math.nan if huge else float(value)
        if math.isfinite(number) and low <= number <= high and not (above and number == low):
            return number
    bounds = f"above {low:g}" if above else f"of at least {low:g}"
    if high < math.inf:
        bounds += f" and at most {high:g}"
    raise error(f"{name} must be a finite number {bounds}, not {brief(value)}.")


def switch(name: str, value: object, error: type[HexinferError] = HexinferError) -> bool:
    if not isinstance(value, bool):
        raise error(f"{name} must be true or false, not {brief(value)}.")
    return value


def unicode_text(name: str, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        before = text[max(0, error.start - 20) : error.start]
        raise RequestError(
            f"{name} has a lone surrogate at character {error.start}, after {before!r}, which is "
            "not valid Unicode. Remove it, or decode the text with the right encoding."
        ) from None
    return text


def one_of(name: str, value: object, choices: Iterable[str]) -> str:
    """The choice that `value` spells, in any letter case."""
    spellings = {choice.lower(): choice for choice in choices}
    if isinstance(value, str) and value.strip().lower() in spellings:
        return spellings[value.strip().lower()]
    raise HexinferError(
        f"{name} must be one of {', '.join(spellings.values())}, not {brief(value)}."
    )


def json_mapping(name: str, value: object) -> dict[str, object]:
    """A copy of a mapping, or of the text of a JSON object."""
    try:
        copy = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (TypeError, ValueError, RecursionError):
        copy = None
    if not isinstance(copy, dict):
        raise HexinferError(f"{name} must be a JSON object, not {brief(value)}.")
    return copy


def known_names(
    kind: str,
    names: Iterable[str],
    known: Collection[str],
    error: type[HexinferError] = HexinferError,
) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, list(known), n=1, cutoff=0.7)
            hint = f"Did you mean {close[0]}?" if close else f"There are {', '.join(known)}."
            raise error(f"There is no {kind} {name}. {hint}")


def brief(value: object) -> str:
    """A repr short enough for an error message."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a number that large"
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def as_list(value: object) -> list[object] | None:
    """The items of a list, array or tensor. None for text, a mapping or a single value."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return list(value)
    return None
