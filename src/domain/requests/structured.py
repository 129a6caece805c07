"""The shape that an answer must take."""

import json
from collections.abc import Mapping, Sequence

import attrs

from ..checks import brief, known_names, switch
from ..errors import RequestError

MAX_STRUCTURE_LENGTH = 1 << 17
MAX_REGEX_LENGTH = 1 << 12
MAX_MARKERS_LENGTH = 1 << 10
# Spaces and escapes make a schema's text longer than it is once parsed and written again.
_LONGEST_SCHEMA_TEXT = 8 * MAX_STRUCTURE_LENGTH
_KINDS = ("json", "json_object", "regex", "choice", "grammar")


@attrs.frozen(kw_only=True)
class StructuredOutputsParams:
    """Give one of `json`, `json_object`, `regex`, `choice` and `grammar`."""

    json: str | Mapping[str, object] | None = None
    """A JSON schema. It is kept as text."""
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """In Lark's or GBNF's syntax."""
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None
    """A regex for the space between JSON's tokens."""
    reasoning_markers: Sequence[str] | None = None
    """Two strings between which the model may first write freely. The first is empty if the
    prompt ends with it."""

    def __attrs_post_init__(self) -> None:
        for name in ("json_object", "disable_any_whitespace"):
            switch(name, getattr(self, name), RequestError)
        for name in ("regex", "grammar", "whitespace_pattern"):
            if not isinstance(value := getattr(self, name), str | None):
                raise RequestError(f"{name} must be a string, not {brief(value)}.")
        given = [name for name in _KINDS if getattr(self, name) not in (None, False)]
        if len(given) != 1:
            raise RequestError(
                f"Structured output takes exactly one of {', '.join(_KINDS)}, "
                f"and was given {' and '.join(given) or 'none'}."
            )
        if self.json is not None:
            object.__setattr__(self, "json", _schema_text(self.json))
        for name in ("choice", "reasoning_markers"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, _strings(name, getattr(self, name)))
        for name, text, limit in (
            ("JSON schema", self.json, MAX_STRUCTURE_LENGTH),
            ("grammar", self.grammar, MAX_STRUCTURE_LENGTH),
            ("list of choices", "|".join(self.choice or ()), MAX_STRUCTURE_LENGTH),
            ("regex", self.regex, MAX_REGEX_LENGTH),
            ("regex", self.whitespace_pattern, MAX_REGEX_LENGTH),
            (
                "pair of reasoning_markers",
                "".join(self.reasoning_markers or ()),
                MAX_MARKERS_LENGTH,
            ),
        ):
            if text and len(text) > limit:
                raise RequestError(
                    f"The {name} has {len(text)} characters, and the limit is {limit}. Shorten it."
                )
        markers = self.reasoning_markers
        if markers is not None and not (len(markers) == 2 and markers[1]):
            raise RequestError('reasoning_markers must be a pair, such as ("<think>", "</think>").')

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, object]) -> "StructuredOutputsParams":
        known_names("structured output setting", keywords, attrs.fields_dict(cls), RequestError)
        return cls(**keywords)  # type: ignore[arg-type]  # each value is checked on construction


def _schema_text(schema: object) -> str:
    if isinstance(schema, str) and len(schema) > _LONGEST_SCHEMA_TEXT:
        return schema  # to be refused for its length, unparsed
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        if isinstance(parsed, Mapping):
            return json.dumps(dict(parsed), allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The JSON schema is not valid JSON: {error}.") from None
    raise RequestError(f"A JSON schema must be an object, not {brief(schema)}.")


def _strings(name: str, values: object) -> tuple[str, ...]:
    if isinstance(values, list | tuple) and values and all(isinstance(v, str) for v in values):
        return tuple(values)
    raise RequestError(f"{name} must be a non-empty list of strings, not {brief(values)}.")
