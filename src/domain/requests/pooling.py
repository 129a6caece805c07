"""What is asked of a pooling model, what it gives back, and what each kind of model can do."""

import attrs

from ..checks import brief, switch, whole_number
from ..errors import RequestError
from ..model.pooling import Task
from ..model.spec import ModelSpec

_SCORING = "llm.score, /v1/score or /v1/rerank"
_ABILITIES = {
    None: "generates text: use llm.generate, llm.chat, /v1/completions or /v1/chat/completions",
    Task.EMBED: f"embeds text: use llm.embed or /v1/embeddings, and for cosines {_SCORING}",
    Task.CLASSIFY: f"scores pairs of texts: use {_SCORING}",
}


def cannot(model: ModelSpec, wish: str) -> RequestError:
    """The refusal of what another kind of model does."""
    task = model.pooling.task if model.pooling else None
    cure = ""
    if task is None and model.architecture == "Qwen3ForCausalLM":
        cure = " If it is Qwen3-Reranker, run with --convert classify."
    return RequestError(f"{model.architecture} does not {wish}. It {_ABILITIES[task]}.{cure}")


@attrs.define(kw_only=True)
class PoolingParams:
    """None always means the model's own setting."""

    dimensions: int | None = None
    """Keeps an embedding's first values, before it is normalised."""
    use_activation: bool | None = None
    """Whether an embedding is normalised, and a score goes through a sigmoid."""
    normalize: bool | None = None
    """The same, for embeddings alone."""
    truncate_prompt_tokens: int | None = None
    """Cuts a longer input's end off. -1 stands for `max_model_len`."""
    prompt_name: str | None = None
    """One of the model's prompts. It goes before each text, or before each query of a pair."""
    instruction: str | None = None
    """A prompt of your own."""
    add_special_tokens: bool = True

    def check(self) -> None:
        if self.dimensions is not None:
            whole_number("dimensions", self.dimensions, 1, error=RequestError)
        if self.truncate_prompt_tokens not in (None, -1):
            name = "truncate_prompt_tokens, unless it is -1,"
            whole_number(name, self.truncate_prompt_tokens, 1, error=RequestError)
        for name in ("use_activation", "normalize", "add_special_tokens"):
            if (value := getattr(self, name)) is not None:
                switch(name, value, RequestError)
        for name in ("prompt_name", "instruction"):
            if not isinstance(value := getattr(self, name), str | None):
                raise RequestError(f"{name} must be a string, not {brief(value)}.")
        if self.prompt_name is not None and self.instruction is not None:
            raise RequestError("Give prompt_name or instruction, and not both.")


@attrs.define
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@attrs.define
class ScoringOutput:
    score: float


@attrs.define
class EmbeddingRequestOutput:
    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    finished: bool = True


@attrs.define
class ScoringRequestOutput:
    request_id: str
    outputs: ScoringOutput
    prompt_token_ids: list[int]
    finished: bool = True
