"""One panel's product: by our kernel, or by torch's library where that is the faster."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....ports import Norm
from .arguments import gains, matrix, triton_dtype
from .kernels.gemv import gemv
from .kernels.matmul import matmul
from .kernels.rows import finish
from .kernels.skinny import skinny_matmul
from .launch import Launch, Step, by_rows, pieces
from .packing import Panel, Prepared, bind_prepare
from .target import Target
from .tuning import GemvTiles, MatmulJob, MatmulTiles

_FINISH_SPAN = 1024
_Binder = Callable[[], Step]


class Epilogue(NamedTuple):
    """`out = activation(gate) * matmul + residual`. The activation is SiLU or GELU."""

    out: Tensor
    residual: Tensor | None = None
    gate: Tensor | None = None
    gelu: bool = False

    def suits_library(self, target: Target, operand: torch.dtype) -> bool:
        widens = self.out.dtype == torch.float32 and target.tuning.library_widens
        return self.gate is None and (self.out.dtype == operand or widens)

    def columns(self, run: slice) -> "Epilogue":
        residual, gate = (t if t is None else t[:, run] for t in (self.residual, self.gate))
        return Epilogue(self.out[:, run], residual, gate, self.gelu)


def bind_matmul(target: Target, x: Prepared, panel: Panel, epilogue: Epilogue) -> Step:
    tuning, capacity = target.tuning, min(len(x.values), len(epilogue.out))
    operand = x.values.dtype if x.values.dtype == panel.values.dtype else torch.float32
    if operand == torch.int8 and not tuning.int8_dot:
        operand = torch.float16
    job = MatmulJob(len(panel.values), panel.inputs, operand.itemsize)
    plain = panel.scales is None and x.values.dtype == panel.values.dtype
    suits = plain and epilogue.suits_library(target, panel.values.dtype)
    library_rows = tuning.library_rows(job) if suits else None
    tiled = partial(_bind_tiles, target, x, panel, epilogue, operand)
    binders: dict[int, _Binder] = {
        fewest: partial(tiled, tuning.fit_matmul(job, tiles))
        for fewest, tiles in tuning.matmuls(job).items()
        if library_rows is None or fewest < library_rows
    }
    if library_rows is not None:
        binders[library_rows] = partial(bind_library, target, x.values[:capacity], panel, epilogue)
    for most, tiles in reversed(tuning.skinny(job).items()) if plain else ():
        binders = _up_to(
            most, partial(_bind_skinny, target, x, panel, epilogue, tiles, most), binders
        )
    if row_tiles := tuning.gemv(job):
        binders = _up_to(1, partial(_bind_gemv, target, x, panel, epilogue, row_tiles), binders)
    return by_rows({fewest: bind() for fewest, bind in binders.items() if fewest <= capacity})


def _up_to(most: int, binder: _Binder, others: Mapping[int, _Binder]) -> dict[int, _Binder]:
    """It takes over so many rows. Each binder is under the fewest rows that it serves."""
    later = {max(fewest, most + 1): others[fewest] for fewest in sorted(others)}
    return {1: binder, **later}


def bind_normed_row(
    target: Target, x: Tensor, panel: Panel, epilogue: Epilogue, norm: Norm
) -> Step | None:
    """A single row's norm and float product in one launch, if the device has that kernel."""
    job = MatmulJob(len(panel.values), panel.inputs, panel.values.itemsize, normed=True)
    tiles = target.tuning.gemv(job)
    # One program may write while another still reads.
    apart = x.untyped_storage().data_ptr() != epilogue.out.untyped_storage().data_ptr()
    if not (tiles and apart):
        return None
    return _bind_gemv(target, Prepared(x), panel, epilogue, tiles, norm)


def _arguments(target: Target, x: Prepared, panel: Panel, epilogue: Epilogue) -> dict[str, Any]:
    return {
        "x": matrix(x.values),
        "scales": x.scales,
        "zeros": x.zeros,
        "weights": panel.values,
        "weight_scales": panel.scales,
        "weight_sums": panel.sums,
        "bias": panel.bias,
        "gate": matrix(epilogue.gate),
        "residual": matrix(epilogue.residual),
        "out": matrix(epilogue.out),
        "N": len(panel.values),
        "K": panel.values.shape[1],
        "PAIRS": panel.pairs,
        "GELU": epilogue.gelu,
        "PDL": target.tuning.pdl,
    }


def _bind_tiles(
    target: Target,
    x: Prepared,
    panel: Panel,
    epilogue: Epilogue,
    operand: torch.dtype,
    tiles: MatmulTiles,
) -> Step:
    launch = Launch(
        matmul,
        warps=tiles.warps,
        stages=tiles.stages,
        OPERAND=triton_dtype(operand),
        ROWS=tiles.rows,
        OUTPUTS=tiles.outputs,
        DEPTH=tiles.depth // operand.itemsize,
        **_arguments(target, x, panel, epilogue),
    )
    across = pieces(len(panel.values), tiles.outputs)
    return lambda rows: launch(pieces(rows, tiles.rows) * across, rows)


def _bind_gemv(
    target: Target,
    x: Prepared,
    panel: Panel,
    epilogue: Epilogue,
    tiles: GemvTiles,
    norm: Norm | None = None,
) -> Step:
    launch = Launch(
        gemv,
        warps=tiles.warps,
        norm=gains(norm),
        OUTPUTS=tiles.outputs,
        DEPTH=tiles.depth // panel.values.itemsize,
        **_arguments(target, x, panel, epilogue),
    )
    return lambda _: launch(pieces(len(panel.values), tiles.outputs))


def _bind_skinny(
    target: Target, x: Prepared, panel: Panel, epilogue: Epilogue, tiles: GemvTiles, rows: int
) -> Step:
    launch = Launch(
        skinny_matmul,
        warps=tiles.warps,
        ROWS=rows,
        OUTPUTS=tiles.outputs,
        DEPTH=tiles.depth // panel.values.itemsize,
        SLICES=tiles.warps,
        **_arguments(target, x, panel, epilogue),
    )
    return lambda rows: launch(pieces(len(panel.values), tiles.outputs), rows)


def bind_library(target: Target, x: Tensor, panel: Panel, epilogue: Epilogue) -> Step:
    weights, (out, residual, *_) = panel.values.T, epilogue

    def multiply(rows: int, into: Tensor) -> None:
        if into.dtype == x.dtype:
            torch.mm(x[:rows], weights, out=into[:rows])
        else:
            torch.mm(x[:rows], weights, out_dtype=into.dtype, out=into[:rows])

    def accumulate(rows: int) -> None:
        out[:rows].addmm_(x[:rows], weights)

    if panel.bias is None and not panel.pairs:
        if residual is None:
            return lambda rows: multiply(rows, out)
        if residual.is_set_to(out) and out.dtype == x.dtype:
            return accumulate

    sums = target.scratch("sums", (len(x), len(panel.values)), out.dtype)
    launch = Launch(
        finish,
        warps=4,
        sums=matrix(sums),
        bias=panel.bias,
        residual=matrix(residual),
        out=matrix(out),
        WIDTH=out.shape[1],
        SPAN=_FINISH_SPAN,
        PAIRS=panel.pairs,
        GELU=epilogue.gelu,
        PDL=target.tuning.pdl,
    )

    def multiply_and_finish(rows: int) -> None:
        multiply(rows, sums)
        launch(rows * pieces(out.shape[1], _FINISH_SPAN))

    return multiply_and_finish


def float_input(
    target: Target,
    x: Tensor,
    dtype: torch.dtype,
    panel: Panel,
    rows: int,
    norm: Norm | None,
    selected: Tensor | None,
) -> tuple[Tensor, list[Step]]:
    """What a panel multiplies, and any step that makes it."""
    if norm is None and selected is None and panel.order is None and not panel.scheme.rotated:
        return x, []
    ready = target.scratch("input", (rows, x.shape[1]), dtype)
    step = bind_prepare(target, x, panel.scheme, Prepared(ready), norm, selected, panel.order)
    return ready, [step]
