"""How a pooling model turns a whole text into one embedding or one score."""

from collections.abc import Mapping
from enum import StrEnum

import attrs

from ..checks import known_names
from ..json_fields import Fields

POOLER_CONFIG = "pooler_config"
"""The key under which a model source adds these settings to `config.json`'s."""
_KEYS = (
    "pooling_type",
    "normalize",
    "use_activation",
    "dimensions",
    "max_seq_length",
    "do_lower_case",
    "prompts",
    "default_prompt_name",
    "include_prompt",
    "use_chat_template",
)


class Task(StrEnum):
    EMBED = "embed"
    CLASSIFY = "classify"
    """A cross-encoder reads a query and a document together."""


class PoolingType(StrEnum):
    MEAN = "mean"
    CLS = "cls"
    LAST = "last"


@attrs.frozen(kw_only=True)
class PoolingSpec:
    task: Task
    pooling_type: PoolingType
    use_activation: bool
    """An embedding is normalised, and a score goes through a sigmoid."""
    dimensions: int | None = None
    max_seq_length: int | None = None
    """What the model was tuned for, which may be fewer than its positions."""
    do_lower_case: bool = False
    prompts: Mapping[str, str] = attrs.field(factory=dict, hash=False)
    """Texts that go before an input, by name."""
    default_prompt_name: str | None = None
    include_prompt: bool = True
    """Whether a prompt's tokens count in the mean."""
    use_chat_template: bool = False
    causal: bool = False
    padding_id: int | None = None
    """RoBERTa gives this token the position of the same number, and counts on from there."""
    token_types: int = 1
    pooled_layers: tuple[str, ...] = ()
    """The linear layers after the pooling."""

    @property
    def summary(self) -> str:
        if self.task is Task.CLASSIFY:
            return f"a pair's score, {'after a sigmoid' if self.use_activation else 'as a logit'}"
        return f"{self.pooling_type} pooling, {'' if self.use_activation else 'not '}normalised"


def read_pooling(settings: Fields, task: Task, usual: PoolingType, width: int) -> PoolingSpec:
    """A classifier's pooling is part of its family, so only an embedder's can be set."""
    known_names(f"key of {settings.source}", settings, _KEYS)
    embeds, prompts = task is Task.EMBED, settings.section("prompts")
    if settings.count("dimensions", width) > width:
        raise settings.refusal("dimensions", f"must be at most {width}")
    if embeds and settings.flag("use_chat_template", False):
        raise settings.refusal("use_chat_template", "is only for rerankers")
    default = "default_prompt_name"
    return PoolingSpec(
        task=task,
        pooling_type=(
            PoolingType(settings.choice("pooling_type", [*PoolingType], usual)) if embeds else usual
        ),
        use_activation=settings.flag(
            "use_activation", not embeds or settings.flag("normalize", True)
        ),
        dimensions=settings.count("dimensions", width) if embeds else None,
        max_seq_length=settings.count("max_seq_length", 0, low=0) or None,
        do_lower_case=settings.flag("do_lower_case", False),
        prompts={name: prompts.text(name, "") for name in prompts},
        default_prompt_name=settings.choice(default, prompts) if settings.has(default) else None,
        include_prompt=settings.flag("include_prompt", True),
        use_chat_template=settings.flag("use_chat_template", False),
    )
