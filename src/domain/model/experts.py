"""A routed mixture of experts: its shape, and the rule that picks each token's experts."""

import attrs

from ..checks import real_number
from ..errors import HexinferError


@attrs.frozen(kw_only=True)
class ClampedGate:
    """`g * sigmoid(alpha * g) * (u + 1)`: gate is cut off above `limit`, and up on both sides."""

    limit: float
    alpha: float

    def __attrs_post_init__(self) -> None:
        real_number("A gate's limit", self.limit, 0, above=True)
        real_number("A gate's alpha", self.alpha, 0, above=True)


@attrs.frozen(kw_only=True)
class ExpertsSpec:
    """`count` gated MLPs of `width` to `inner` to `width`, of which a token takes `chosen`.

    An expert's score is the softmax, or the sigmoid, of the router's logits. Its rank is that plus
    the router's bias. The experts form `groups` equal runs; a token keeps the `chosen_groups`
    whose `group_leaders` best ranks have the highest sum, and takes the best ranks within those.
    A result's weight is its score, over the sum of those chosen if `normalized`, times `scale`.
    """

    count: int
    chosen: int
    width: int
    inner: int
    sigmoid: bool = False
    groups: int = 1
    chosen_groups: int = 1
    group_leaders: int = 1
    normalized: bool = False
    scale: float = 1.0
    clamp: ClampedGate | None = None
    """In place of SiLU, as in gpt-oss. It implies `biased`."""
    gelu: bool = False
    """In place of SiLU, as in Gemma 4. It implies `scaled_router`."""
    relu2: bool = False
    """The experts have no gate, as in Nemotron-H: each is `down(max(up(x), 0) ** 2)`."""
    before: int = 0
    after: int = 0
    """So many of the first and of the last are on other ranks: routed to, but not added."""

    def __attrs_post_init__(self) -> None:
        if self.gelu + self.relu2 + bool(self.clamp) > 1:
            raise HexinferError("Experts have only one of GELU, squared ReLU and a clamped gate.")
        if min(self.width, self.inner, self.groups) < 1 or self.count % self.groups:
            raise HexinferError(
                f"{self.count} experts of {self.width} x {self.inner} do not make {self.groups} "
                "equal groups. Check the model's config."
            )
        if min(self.before, self.after) < 0 or not self.held:
            raise HexinferError(f"A rank must hold one or more of the {self.count} experts.")
        if not (
            1 <= self.chosen_groups <= self.groups
            and 1 <= self.group_leaders <= self.group_size
            and 1 <= self.chosen <= self.chosen_groups * self.group_size
        ):
            raise HexinferError(
                f"A token cannot take {self.chosen} experts from {self.chosen_groups} of "
                f"{self.groups} groups of {self.group_size}, each ranked by its best "
                f"{self.group_leaders}. Check num_experts_per_tok, n_group and topk_group."
            )

    @property
    def held(self) -> range:
        return range(self.before, self.count - self.after)

    @property
    def group_size(self) -> int:
        return self.count // self.groups

    @property
    def biased(self) -> bool:
        """The router's logits and every expert's layers have biases."""
        return self.clamp is not None

    @property
    def scaled_router(self) -> bool:
        """The router has its own norm, and a scale for each expert."""
        return self.gelu

    @property
    def op(self) -> str:
        """The name of the op that runs it."""
        if self.gelu:
            return "gelu_experts"
        if self.relu2:
            return "relu2_experts"
        return "clamped_experts" if self.clamp else "experts"
