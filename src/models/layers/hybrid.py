"""Which layers of a hybrid model attend."""

from collections.abc import Sequence

from ...domain.checks import one_of
from ...domain.errors import HexinferError
from ..config import Config
from .attention import FULL

LINEAR = "linear_attention"
_OLD_NAMES = {"attention": FULL, "mamba": LINEAR, "conv": LINEAR}


def hybrid_layers(
    config: Config, default: Sequence[str], *, key: str = "layer_types", others: Sequence[str] = ()
) -> list[str]:
    """The config's own kinds, or else `default`. Each is `FULL`, `LINEAR` or one of `others`."""
    kinds = [_OLD_NAMES.get(kind, kind) for kind in config.texts(key) or default]
    if len(kinds) != len(default):
        raise config.refusal(key, f"must name {len(default)} layers, as num_hidden_layers says")
    if FULL not in kinds:
        raise HexinferError(
            f"{config.source}: none of the {len(kinds)} layers is {FULL}, and a model must attend "
            f"at least once. Check its {key}."
        )
    return [one_of(f"{config.source}: {key}", kind, (FULL, LINEAR, *others)) for kind in kinds]
