"""How a grouped layer lies on the device: two int32 matrices, each with a row for each output.

The *codes* come in groups of 32. In each run of 16, the two halves are interleaved, and every four
codes in that order are a *quad*: just what one thread gives a tensor core. 8-bit codes are stored
so, a quad to a word. Narrower ones are cut into a low and a high plane of 4, 2 or 1 bits, which lie
one after the other. A group takes as many words of a plane as that has bits. Each byte of a word
belongs to one place in a quad, so a shift and a mask give a whole quad. The fields of a byte go
through the group's two runs first, and through a run's four quads second.

The *factors* are a row's scales, minimums, subscales and subminimums, each from a whole word.
Rows are interleaved word by word in *bands* of 8, so that a warp finds its rows' in one cache line.
"""

import attrs
import torch
from torch import Tensor
from torch.nn.functional import pad

from .....domain.model.groups import INPUT_GROUP, GroupFormat, Offsets
from .....ports import Groups
from ..launch import pieces

_PLANES = {2: (2, 0), 3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 8: (8, 0)}
_WORD = 4
_BAND = 8


@attrs.frozen
class Field:
    """One kind of factor."""

    kind: str
    size: int
    """In bytes."""
    span: int
    """The inputs that share one."""
    first: int
    words: int


@attrs.frozen(kw_only=True)
class GroupLayout:
    """A `GroupFormat` at one width, in the terms that a kernel compiles in."""

    inputs: int
    groups: int
    """Of 32 codes."""
    low: int
    high: int
    """The bits of each plane."""
    fp8: bool
    table: tuple[int, ...]
    """Any 16 levels, each plus 128, as four words."""
    zero: int
    """What to take from a code, or from its entry in the table."""
    zero_points: bool
    finest: int
    """The fewest inputs that share a factor."""
    scales: Field | None = None
    minimums: Field | None = None
    subscales: Field | None = None
    subminimums: Field | None = None
    factor_words: int
    band: int = attrs.field(default=_BAND, init=False)

    @property
    def unit(self) -> int:
        """The codes that a thread loads at once: 16 bytes of them at most."""
        return 16 if self.low == 8 else INPUT_GROUP

    @property
    def has_table(self) -> bool:
        return bool(self.table)

    @property
    def bits(self) -> int:
        return self.low + self.high

    @property
    def code_words(self) -> int:
        return self.groups * self.bits


def layout_of(form: GroupFormat, inputs: int) -> GroupLayout:
    floats = form.scales and (form.scales.value, form.scales.size, form.block)
    wanted = {
        "scales": floats,
        "minimums": form.has_minimums and floats,
        "subscales": form.subscales and (form.subscales.value, 1, form.group),
        "subminimums": form.has_subminimums and ("uint8", 1, form.group),
    }
    groups, fields, words = pieces(inputs, INPUT_GROUP), {}, 0
    for name, field in wanted.items():
        if field:
            kind, size, span = field
            length = pieces(pieces(groups * INPUT_GROUP, span) * size, _WORD)
            fields[name] = Field(kind, size, span, words, length)
            words += length
    entries = bytes(level + 128 for level in form.levels)
    return GroupLayout(
        inputs=inputs,
        groups=groups,
        low=_PLANES[form.bits][0],
        high=_PLANES[form.bits][1],
        fp8=form.fp8,
        table=tuple(memoryview(entries).cast("i")),
        zero=128 if form.levels else form.zero,
        zero_points=form.offsets is Offsets.ZERO_POINTS,
        finest=form.group,
        factor_words=words,
        **fields,
    )


def packed_codes(layout: GroupLayout, codes: Tensor) -> Tensor:
    """From uint8 [outputs, inputs]."""
    outputs, groups = len(codes), layout.groups
    padded = pad(codes, (0, groups * INPUT_GROUP - layout.inputs))
    quads = padded.view(outputs, groups, 2, 2, 8).mT.reshape(outputs, groups, 2, 4, 4)
    if layout.low == 8:
        return quads.flatten(1).view(torch.int32)
    planes = []
    for bits, below in ((layout.low, 0), (layout.high, layout.low)):
        if bits:
            fields = quads.transpose(2, 3).reshape(outputs, -1, 8 // bits, 4)
            parts = (fields >> below & (1 << bits) - 1).unbind(2)
            planes.append(torch.stack([p << bits * i for i, p in enumerate(parts)]))
    summed = [plane.sum(0, dtype=torch.uint8).flatten(1) for plane in planes]
    return torch.cat(summed, 1).view(torch.int32)


def packed_factors(layout: GroupLayout, groups: Groups) -> Tensor:
    sections = []
    for name, tensor in groups.tensors.items():
        raw = tensor.flatten().view(torch.uint8).view(len(tensor), -1)
        sections.append(pad(raw, (0, getattr(layout, name).words * _WORD - raw.shape[1])))
    return torch.cat(sections, 1).view(torch.int32)


def banded(factors: Tensor) -> Tensor:
    padded = pad(factors, (0, 0, 0, -len(factors) % _BAND))
    return padded.view(-1, _BAND, padded.shape[1]).mT.contiguous().view(padded.shape)
