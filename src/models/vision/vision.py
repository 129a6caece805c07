"""What a family that takes images describes: how one is cut up, encoded and written in a prompt.

An image becomes tiles, which are encoded apart. A tile's patches go through the tower, and then
each `merge` x `merge` block of them becomes one token, through the projector.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...domain.checks import whole_number
from ...domain.json_fields import Fields
from ...domain.model.spec import LinearSpec
from ...domain.model.vision import Bidirectional, VisionSpec
from ...ports.images import Pixels, Size
from ..config import Config
from ..graph.builder import Scope, Value
from ..graph.encoder import EncoderGraph, trace_encoder
from ..graph.nodes.encoder import Input, Pool

if TYPE_CHECKING:
    from torch import Tensor

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]
Read = Callable[[str, tuple[int, ...]], "Tensor"]
"""A stored tensor, by its name and shape."""
Spell = Callable[[int], str]
"""A token's text."""

PATCHES, POSITION_EMBEDDINGS, MERGED = "patches", "position embeddings", "merged"
ROPE, NO_ROPE = "rope", "no rope"
LANCZOS, BILINEAR, BICUBIC = 1, 2, 3
_LAST_FILTER = 5


class Grid(NamedTuple):
    """A tile's size, in tokens."""

    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


class Vision(ABC):
    """It allocates nothing. A subclass's constructor sets what has no default here."""

    processor_defaults: ClassVar[Mapping[str, object]]
    """The image processor's settings that it reads, as transformers assumes them."""
    renames: ClassVar[tuple[tuple[str, str], ...]] = ()
    """Prefixes of tensors' names as the checkpoint may spell them, and as the nodes do."""
    frames = 1
    """How many times a patch's pixels are repeated."""
    head_size = 0
    """Of a tower that rotates its heads."""
    bidirectional = Bidirectional.NONE
    rope_axes: tuple[int, ...] = ()
    filler_token = 0
    width: int
    patch_size: int
    merge: int
    max_tokens: int
    """Of one tile."""
    image_token: int
    """It holds the place of each of an image's embeddings."""
    placeholder: int
    """The token that stands for a whole image, until `expansion` replaces it."""
    position_table: tuple[str, tuple[int, ...]]
    """Its name and shape."""

    def __init__(self, config: Config, processor: Fields) -> None:
        """`config` is the whole model's, and its `hidden_size` the language model's."""
        usual = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255}
        self.processor = Config(processor, {**usual, **self.processor_defaults})
        self.text_width = config.hidden_size
        resample = self.processor.count("resample", low=0)
        self.resample = whole_number(f"{processor.source}: resample", resample, 0, _LAST_FILTER)
        self.levels = _levels(self.processor)
        """[256, 3]: what the tower is given for each value of each channel."""
        self.derived: dict[str, Callable[[Read], Tensor]] = {}
        """Tensors that the nodes read and the checkpoint has in another form, or not at all."""
        if not self.processor.flag("do_resize"):
            raise self.processor.refusal("do_resize", "must be true")

    @abstractmethod
    def tower(self, model: Scope, patches: Value, positions: Value) -> Value:
        """If it ends with `pool`, a block's patches are averaged, and else laid side by side."""

    @abstractmethod
    def projector(self, model: Scope, merged: Value) -> Value: ...

    @abstractmethod
    def grids(self, size: Size) -> list[Grid]:
        """Of an image's tiles."""

    @abstractmethod
    def position_embeddings(self, table: Floats, rows: Indices, columns: Indices) -> Floats:
        """For the patches at those places, which make up a tile."""

    @abstractmethod
    def expansion(self, size: Size, spell: Spell) -> str: ...

    def marker(self, spell: Spell) -> str:
        """What the model's chat template writes for an image."""
        return spell(self.placeholder)

    def tiles(self, image: Pixels) -> Iterable[Pixels]:
        """By default there is one, which is all of it."""
        ((rows, columns),), side = self.grids(image.size), self.patch_size * self.merge
        return [image.resize((columns * side, rows * side), self.resample)]

    def angles(self, rows: Indices, columns: Indices) -> Floats:
        """[patches, head_size / 2], for `ROPE`."""
        raise NotImplementedError

    def convolution(self, scope: Scope, name: str, patches: Value, *, video: bool = False) -> Value:
        """One whose stride is its size is a linear layer over patches."""
        weight, side = f"{scope.path}.{name}.weight", self.patch_size
        shape = (self.width, 3, *((self.frames,) if video else ()), side, side)
        self.derived[weight] = lambda read: read(weight, shape).movedim(1, -1).flatten(1)
        return scope.linear(name, patches, self.width, bias=True)

    @functools.cached_property
    def graphs(self) -> tuple[EncoderGraph, EncoderGraph]:
        """The tower's and the projector's."""
        pixels = self.frames * 3 * self.patch_size**2
        tower = trace_encoder(
            lambda model: self.tower(
                model, model.given(PATCHES, pixels), model.given(POSITION_EMBEDDINGS, self.width)
            )
        )
        merged = self.width * (1 if isinstance(tower.result, Pool) else self.merge**2)
        return tower, trace_encoder(
            lambda model: self.projector(model, model.given(MERGED, merged))
        )

    @functools.cached_property
    def spec(self) -> VisionSpec:
        tower, projector = self.graphs

        def linears(graph: EncoderGraph, *, derived: bool) -> tuple[LinearSpec, ...]:
            layers = (layer for node in graph.nodes for layer in node.linears)
            return tuple(one for one in layers if (f"{one.name}.weight" in self.derived) == derived)

        patches = self.max_tokens * self.merge**2
        given = sum(node.width for node in tower.nodes if isinstance(node, Input))
        # The two rope tables are float32, whatever the activations are.
        width = tower.activation_width + given + 4 * self.head_size
        return VisionSpec(
            tower=linears(tower, derived=False),
            projector=linears(projector, derived=False),
            derived=linears(tower, derived=True) + linears(projector, derived=True),
            renames=self.renames,
            float32_parameters=tower.float32_parameters + projector.float32_parameters,
            position_parameters=math.prod(self.position_table[1]),
            max_patches=patches,
            activations=patches * width + self.max_tokens * projector.activation_width,
            bidirectional=self.bidirectional,
            rope_axes=self.rope_axes,
            filler_token=self.filler_token,
        )


def _levels(processor: Config) -> Floats:
    factor = processor.number("rescale_factor") if processor.flag("do_rescale") else 1
    levels = np.repeat((np.arange(256.0) * factor).astype(np.float32)[:, None], 3, 1)
    if not processor.flag("do_normalize", True):
        return levels
    mean, spread = (_by_channel(processor, key) for key in ("image_mean", "image_std"))
    if not spread.all():
        raise processor.refusal("image_std", "must not be 0")
    return (levels - mean) / spread


def _by_channel(processor: Config, key: str) -> Floats:
    given = processor.raw(key)
    values = given if isinstance(given, list | tuple) else [given] * 3
    if len(values) != 3 or not all(isinstance(value, int | float) for value in values):
        raise processor.refusal(key, "must list 3 numbers")
    return np.array(values, np.float32)
