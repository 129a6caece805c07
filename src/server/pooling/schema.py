"""The bodies of OpenAI's embeddings, Cohere's and Jina's rerank, and vLLM's score."""

from typing import Annotated, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from ...domain.requests.pooling import PoolingParams
from ..schema import FAIL_FAST, Body, Ids, Object, Switch, Unsupported, Whole
from ..settings import MAX_POOLING_INPUTS


def _some(value: object) -> object:
    """Before the union, whose error would be about the wrong form."""
    several = isinstance(value, list) and not (value and isinstance(value[0], int))
    if isinstance(value, list) and several and not 0 < len(value) <= MAX_POOLING_INPUTS:
        raise ValueError(f"it must list from 1 to {MAX_POOLING_INPUTS} inputs")
    return value


_SOME = BeforeValidator(_some)
Texts = Annotated[list[str], FAIL_FAST]


class PoolingBody(Body):
    unsupported: ClassVar[Unsupported] = {
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "max_tokens_per_doc": (0,),
        "messages": (),
        "truncation_side": ("right",),
    }
    truncate_prompt_tokens: Whole | None = None
    use_activation: Switch | None = None
    prompt_name: str | None = None
    instruction: str | None = None

    @property
    def params(self) -> PoolingParams:
        names = PoolingParams.__annotations__.keys() & type(self).model_fields.keys()
        return PoolingParams(**{name: getattr(self, name) for name in names})


class EmbeddingBody(PoolingBody):
    input: Annotated[str | Texts | Ids | Annotated[list[Ids], FAIL_FAST], _SOME]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Whole | None = None
    normalize: Switch | None = None
    add_special_tokens: Switch = True

    @property
    def inputs(self) -> list[object]:
        given = self.input
        return [given] if isinstance(given, str) or isinstance(given[0], int) else [*given]


class ScoreBody(PoolingBody):
    text_1: Annotated[str | Texts, _SOME] = Field(
        validation_alias=AliasChoices("text_1", "queries", "data_1")
    )
    text_2: Annotated[str | Texts, _SOME] = Field(
        validation_alias=AliasChoices("text_2", "documents", "data_2")
    )


class Document(Object):
    text: str


class RerankBody(PoolingBody):
    query: str
    documents: Annotated[list[str | Document], FAIL_FAST, _SOME]
    top_n: Whole = Field(0, ge=0)
    return_documents: Switch = True
