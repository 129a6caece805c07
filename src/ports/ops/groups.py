"""A layer's scales for groups of inputs, and what its codes then stand for."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import attrs

from ...domain.model.groups import GroupFormat, Offsets, Subscales

if TYPE_CHECKING:
    from torch import Tensor


@attrs.frozen(kw_only=True, eq=False)
class Groups:
    """It has just the tensors that its format names.

    A kernel may round its inputs to int8, with a scale for each `INPUT_GROUP` of them, unless the
    codes are FP8.
    """

    format: GroupFormat
    scales: Tensor | None = None
    minimums: Tensor | None = None
    """Both are [outputs, blocks], in the format's float type."""
    subscales: Tensor | None = None
    subminimums: Tensor | None = None
    """Both are uint8 [outputs, groups]. A subscale is the bits of its type."""
    order: Tensor | None = None
    """int32 [inputs]. Column k of the codes multiplies input `order[k]`."""
    rotated: bool = False
    """The weights were rotated as for `Weight.quantize`, so each input is too, after its order."""
    fp8_inputs: bool = False
    """A kernel may round each row of inputs to e4m3, with the scale `max|x| / 448`."""

    @property
    def plain(self) -> bool:
        """Column k of the codes is simply input k."""
        return self.order is None and not self.rotated

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Those that it has, of the four with a row for each output."""
        names = ("scales", "minimums", "subscales", "subminimums")
        return {name: each for name in names if (each := getattr(self, name)) is not None}

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> Groups:
        changed = {name: change(each) for name, each in self.tensors.items()}.get
        return attrs.evolve(
            self,
            scales=changed("scales"),
            minimums=changed("minimums"),
            subscales=changed("subscales"),
            subminimums=changed("subminimums"),
        )

    def of_columns(self, run: range) -> Groups:
        """For those columns of the codes, as inputs in order. No group of theirs may span two."""

        def cut(values: Tensor | None, span: int) -> Tensor | None:
            return None if values is None else values[:, run.start // span : run[-1] // span + 1]

        return attrs.evolve(
            self,
            scales=cut(self.scales, self.format.block),
            minimums=cut(self.minimums, self.format.block),
            subscales=cut(self.subscales, self.format.group),
            subminimums=cut(self.subminimums, self.format.group),
            order=None,
        )

    def dequantize(self, codes: Tensor) -> Tensor:
        """The float32 weights of uint8 [outputs, inputs], still in the codes' order and basis."""
        import torch

        form, inputs = self.format, codes.shape[1]
        if form.levels:
            levels = torch.tensor(form.levels, dtype=torch.float32, device=codes.device)[
                codes.int()
            ]
        else:
            levels = (codes.view(torch.float8_e4m3fn) if form.fp8 else codes).float() - form.zero
        scales, offsets = (
            each if each is None else each.repeat_interleave(form.group, 1)[:, :inputs]
            for each in self.per_group(-(-inputs // form.group))
        )
        assert scales is not None
        return levels * scales if offsets is None else levels * scales - offsets

    def per_group(self, count: int) -> tuple[Tensor, Tensor | None]:
        """Each group's scale and any offset, as float32 [outputs, count]."""
        form = self.format

        def product(of_blocks: Tensor | None, of_groups: Tensor | None) -> Tensor:
            if of_blocks is None:
                assert of_groups is not None
                return of_groups
            spread = of_blocks.float().repeat_interleave(form.block // form.group, 1)[:, :count]
            return spread if of_groups is None else spread * of_groups

        scales = product(self.scales, self._float_subscales())
        if form.offsets is Offsets.ZERO_POINTS:
            assert self.subminimums is not None
            return scales, scales * self.subminimums
        return scales, product(self.minimums, self.subminimums) if form.offsets else None

    def _float_subscales(self) -> Tensor | None:
        import torch

        if self.subscales is None:
            return None
        if self.format.subscales is Subscales.E8M0:
            return torch.exp2(self.subscales.double() - 128).float()
        signed = self.format.subscales is Subscales.INT8
        return self.subscales.view(torch.int8 if signed else torch.float8_e4m3fn).float()
