"""A layer's scheme, and which layers of a model have which."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import ClassVar

import attrs

from ..groups import GroupFormat

ROTATION_BLOCK = 64
# 255 x 128 x 65,536 still fits the int32 sum.
MAX_INT8_INPUTS = 65_536


@attrs.frozen
class W8A8:
    """int8 weights, which are always symmetric, and int8 inputs."""

    dynamic: bool = True
    symmetric: bool = True
    at_load: bool = False


@attrs.frozen(kw_only=True)
class Grouped:
    """Codes with scales for groups."""

    format: GroupFormat


@attrs.frozen(kw_only=True)
class Encoded(Grouped):
    """As a file stores them. Each encoding is a subclass, with its own details."""

    decoder: ClassVar[str]
    """The module in `models.loading.encodings` that reads it."""


@attrs.frozen(kw_only=True)
class GroupedAtLoad(Grouped):
    """Made from float weights while loading."""

    rotated: bool = False


Scheme = W8A8 | Grouped


@attrs.frozen(kw_only=True)
class Quantization:
    """The scheme of each linear layer. The first target that matches a layer wins."""

    name: str
    summary: str = "the checkpoint's own weights and scales"
    """For the plan to show."""
    layers: Mapping[str, Scheme] = attrs.field(factory=dict, hash=False, repr=False)
    """By exact name, before any target. Only here can an embedding table have a scheme."""
    targets: tuple[tuple[str, Scheme | None], ...] = ()
    ignore: tuple[str, ...] = ()
    renames: tuple[tuple[str, str], ...] = ()
    """Prefixes of layers' names as the checkpoint may spell them, and as the model does."""

    def with_renames(self, renames: tuple[tuple[str, str], ...]) -> "Quantization":
        """With no targets it stays as it is, so that floats still equal `UNQUANTIZED`."""
        return attrs.evolve(self, renames=renames) if self.targets else self

    def scheme(self, layer: str) -> Scheme | None:
        if layer in self.layers:
            return self.layers[layer]
        names = [
            stored + layer.removeprefix(ours)
            for stored, ours in self.renames
            if layer.startswith(ours)
        ] or [layer]
        exact, patterns = self._ranks
        first = min(exact.get(name, len(self._rules)) for name in names)
        for rank, pattern in patterns:
            if rank < first and any(pattern.match(name) for name in names):
                return self._rules[rank][1]
        return self._rules[first][1] if first < len(self._rules) else None

    @property
    def schemes(self) -> set[Scheme]:
        return {*self.layers.values(), *(scheme for _, scheme in self.targets if scheme)}

    def table_scheme(self, embedding: str) -> Grouped | None:
        scheme = self.layers.get(embedding)
        return scheme if isinstance(scheme, Grouped) else None

    @functools.cached_property
    def _rules(self) -> tuple[tuple[str, Scheme | None], ...]:
        return (*((ignored, None) for ignored in self.ignore), *self.targets)

    @functools.cached_property
    def _ranks(self) -> tuple[dict[str, int], list[tuple[int, re.Pattern[str]]]]:
        """Names are looked up, since a model with experts has thousands of layers and of names."""
        targets = [(rank, target) for rank, (target, _) in enumerate(self._rules)]
        exact = {target: rank for rank, target in reversed(targets)}
        return exact, [(rank, found) for rank, target in targets if (found := expression(target))]


UNQUANTIZED = Quantization(name="none")


def stores_floats(scheme: Scheme | None) -> bool:
    """Whether the checkpoint holds the layer as a plain float tensor."""
    return scheme is None or isinstance(scheme, GroupedAtLoad) or scheme == W8A8(at_load=True)


def rotation_block(inputs: int) -> int:
    """The Hadamard block for a layer: 64, or the largest power of two that divides its inputs."""
    return min(ROTATION_BLOCK, inputs & -inputs)


def expression(target: str) -> re.Pattern[str] | None:
    """A target is `re:` and an expression, `Linear` for every layer, or else a layer's name."""
    if target == "Linear":
        return re.compile("")
    return re.compile(target[3:]) if target.startswith("re:") else None


def modules_pattern(modules: Iterable[str]) -> str:
    """The target for every layer in these modules, named in whole or in part, and with any `*`."""
    names = (".*".join(map(re.escape, re.split(r"\.?\*+", each.strip(".")))) for each in modules)
    return rf"re:(?:.*\.)?(?:{'|'.join(names)})(?:\.|$)"
