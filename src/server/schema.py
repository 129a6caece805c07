"""What every API's bodies share. Types are checked here, and sampling's ranges in the domain."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Strict,
    model_validator,
)

from .settings import (
    MAX_ALLOWED_TOKENS,
    MAX_BAD_WORDS,
    MAX_EDITED_TOKENS,
    MAX_SALT_LENGTH,
    MAX_STOP_LENGTH,
    MAX_STOPS,
)

JsonObject = dict[str, Any]
Unsupported = Mapping[str, tuple[object, ...]]
Phrase = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
# A long list of wrong items must not become a long list of errors.
FAIL_FAST = Field(fail_fast=True)
Ids = Annotated[list[int], FAIL_FAST]


def _no_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it must be a number, not true or false")
    return value


def few_keys(value: object) -> object:
    """pydantic would first make an error for each wrong item."""
    if isinstance(value, dict) and len(value) > MAX_EDITED_TOKENS:
        raise ValueError(f"it may have at most {MAX_EDITED_TOKENS} keys")
    return value


def by_type(tags: Mapping[str | None, str], other: str | None = None) -> Discriminator:
    """Chooses a union's form by its `type`. Tags are in brackets, which errors leave out."""

    def tag(value: object) -> str | None:
        kind = value.get("type") if isinstance(value, dict) else getattr(value, "type", 0)
        return tags.get(kind, other) if isinstance(kind, str | None) else None

    known = "a string" if other else f"one of {', '.join(filter(None, tags))}"
    message = f"it must be an object whose type is {known}"
    return Discriminator(tag, custom_error_type="unknown_form", custom_error_message=message)


# As in vLLM, a scalar may come as 4.0 or "4", and a switch as 0 or "false". Token ids may not.
Whole = Annotated[int, Strict(False), BeforeValidator(_no_switch)]
Real = Annotated[float, Strict(False), BeforeValidator(_no_switch)]
Switch = Annotated[bool, Strict(False)]


class Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, values: object) -> object:
        if not isinstance(values, dict):
            return values
        return {name: value for name, value in values.items() if value is not None}


class Body(Object):
    unsupported: ClassVar[Unsupported] = {}
    """The API's own fields that would change the answer, with the values that do not."""
    model: str | None = None


class TransferParams(Object):
    do_remote_decode: Switch = False
    do_remote_prefill: Switch = False
    remote_engine_id: str | None = None
    remote_request_id: str | None = None


class ReleaseBody(Body):
    kv_transfer_params: TransferParams


class GenerationBody(Body):
    """Every route that generates takes these."""

    temperature: Real | None = None
    top_p: Real | None = None
    top_k: Whole | None = None
    min_p: Real | None = None
    presence_penalty: Real | None = None
    frequency_penalty: Real | None = None
    repetition_penalty: Real | None = None
    logit_bias: Annotated[dict[str, Real], BeforeValidator(few_keys)] | None = Field(
        None, max_length=MAX_EDITED_TOKENS
    )
    seed: Whole | None = None
    min_tokens: Whole | None = None
    thinking_token_budget: Whole | None = None
    stop: Annotated[list[Phrase], Field(max_length=MAX_STOPS)] | Phrase | None = None
    stop_token_ids: Annotated[Ids, Field(max_length=MAX_EDITED_TOKENS)] | None = None
    include_stop_str_in_output: Switch | None = None
    ignore_eos: Switch | None = None
    skip_special_tokens: Switch | None = None
    allowed_token_ids: Annotated[Ids, Field(max_length=MAX_ALLOWED_TOKENS)] | None = None
    bad_words: Annotated[list[Phrase], Field(max_length=MAX_BAD_WORDS)] | None = None
    stream: Switch = False
    cache_salt: str | None = Field(None, min_length=1, max_length=MAX_SALT_LENGTH, repr=False)
    kv_transfer_params: TransferParams = TransferParams()
