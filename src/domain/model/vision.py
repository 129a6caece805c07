"""What planning and the step loop need to know about a model's vision encoder."""

from __future__ import annotations

from enum import Enum, auto
from typing import TYPE_CHECKING

import attrs

if TYPE_CHECKING:
    from .spec import LinearSpec


class Bidirectional(Enum):
    """The language model's layers in which an image's tokens attend to each other."""

    NONE = auto()
    WINDOWED = auto()
    ALL = auto()


@attrs.frozen(kw_only=True)
class VisionSpec:
    tower: tuple[LinearSpec, ...]
    """The layers of its transformer blocks, which are all that is quantised at load."""
    projector: tuple[LinearSpec, ...]
    derived: tuple[LinearSpec, ...]
    """Made from tensors of other shapes, such as the patches' convolution. They stay float."""
    renames: tuple[tuple[str, str], ...]
    float32_parameters: int
    position_parameters: int
    """Of the table of position embeddings, which stays on the host."""
    max_patches: int
    """In one tile. Tiles are encoded one at a time."""
    activations: int
    """Values in the buffers for such a tile."""
    bidirectional: Bidirectional
    rope_axes: tuple[int, ...]
    """With M-RoPE, the axis that each of the text's frequencies follows: time, row or column."""
    filler_token: int
    """What further embedding tables see in place of an image's tokens."""

    @property
    def linears(self) -> tuple[LinearSpec, ...]:
        return (*self.tower, *self.projector, *self.derived)
