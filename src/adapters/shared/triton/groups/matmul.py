"""A grouped panel's matmul, by whichever kernel suits the step's rows."""

from typing import Any

import attrs
import torch
from torch import Tensor

from .....domain.model.groups import INPUT_GROUP
from .....ports import Norm
from ..arguments import matrix
from ..kernels.groups.gemv import group_gemv
from ..kernels.groups.matmul import dequantize, fp8_matmul, group_matmul
from ..launch import Launch, Step, by_rows, in_turn, pieces
from ..matmul import Epilogue, bind_library, float_input
from ..packing import Panel, Prepared, Scheme, bind_prepare
from ..target import Target
from .layout import GroupLayout
from .tuning import MOST_SPLITS, Fp8Tiles, GroupGemvTiles, GroupsJob, GroupTiles

# For the library, a layer is decoded so many weights at a time.
_DECODED = 1 << 26
_DECODE_ROWS, _DECODE_DEPTH = 16, 256
_FP8_DEPTH = 128


def bind_grouped(
    target: Target,
    x: Tensor,
    panel: Panel,
    epilogue: Epilogue,
    norm: Norm | None,
    selected: Tensor | None,
) -> Step:
    tuning, capacity, layout = target.tuning, len(epilogue.out), _layout(panel)
    job = GroupsJob(len(panel.values), layout, x.itemsize)
    rounds = panel.scheme.fp8_inputs and x.itemsize == 2
    fp8 = tuning.groups.fp8_matmuls(job, blocks=panel.scheme.fp8_blocks) if rounds else ()
    ready, prepare = float_input(target, x, x.dtype, panel, capacity, norm, selected)

    many = fp8[0].fewest_rows if fp8 else tuning.groups.library_rows(job)
    if not (fp8 or epilogue.suits_library(target, x.dtype)):
        many = capacity + 1
    steps = {
        fewest: _bind_tiles(target, ready, panel, epilogue, tuning.fit_groups(job, tiles), fewest)
        for fewest, tiles in tuning.groups.matmuls(job).items()
        if fewest < min(many, capacity + 1)
    }
    if steps and (row_tiles := tuning.groups.gemv(job)):
        steps |= {
            2: steps.get(2, steps[1]),
            1: _bind_gemv(target, ready, panel, epilogue, row_tiles),
        }
    if many <= capacity and not fp8:
        steps[many] = _bind_decoded(target, ready[:capacity], panel, epilogue)
    steps = {fewest: in_turn(*prepare, step) for fewest, step in steps.items()}
    for tiles in fp8:
        if tiles.fewest_rows <= capacity:
            steps[tiles.fewest_rows] = _bind_fp8(target, x, panel, epilogue, norm, selected, tiles)
    return by_rows(steps)


def bind_dequantize(
    target: Target, panel: Panel, out: Tensor, selected: Tensor | None = None
) -> Step:
    """The panel's first rows as floats, or its selected ones."""
    launch = Launch(
        dequantize,
        warps=4,
        codes=panel.values,
        factors=panel.scales,
        outputs=len(panel.values),
        selected=selected,
        out=matrix(out),
        L=panel.scheme.layout,
        ROWS=_DECODE_ROWS,
        DEPTH=_DECODE_DEPTH,
        PTX=target.tuning.ptx,
        PDL=target.tuning.pdl,
    )
    turns = pieces(panel.inputs, _DECODE_DEPTH)
    return lambda rows: launch(pieces(rows, _DECODE_ROWS) * turns, rows)


def _layout(panel: Panel) -> GroupLayout:
    assert panel.scheme.layout
    return panel.scheme.layout


def _arguments(target: Target, x: Tensor, panel: Panel, epilogue: Epilogue) -> dict[str, Any]:
    return {
        "x": matrix(x),
        "codes": panel.values,
        "factors": panel.scales,
        "bias": panel.bias,
        "gate": matrix(epilogue.gate),
        "residual": matrix(epilogue.residual),
        "out": matrix(epilogue.out),
        "N": len(panel.values),
        "L": panel.scheme.layout,
        "PAIRS": panel.pairs,
        "GELU": epilogue.gelu,
        "PDL": target.tuning.pdl,
    }


def _bind_gemv(
    target: Target, x: Tensor, panel: Panel, epilogue: Epilogue, tiles: GroupGemvTiles
) -> Step:
    launch = Launch(
        group_gemv,
        warps=tiles.warps,
        OUTPUTS=tiles.outputs,
        THREADS=32 * tiles.warps,
        **_arguments(target, x, panel, epilogue),
    )
    return lambda _: launch(pieces(len(panel.values), tiles.outputs))


def _bind_tiles(
    target: Target, x: Tensor, panel: Panel, epilogue: Epilogue, tiles: GroupTiles, fewest: int
) -> Step:
    across = pieces(len(panel.values), tiles.outputs)
    wanted = int(tiles.residents * target.tuning.processors)

    def programs(rows: int) -> tuple[int, int]:
        """The tiles, and the splits of each."""
        count = pieces(rows, tiles.rows) * across
        return count, max(1, min(wanted // count, MOST_SPLITS, panel.inputs // tiles.depth))

    launch = Launch(
        group_matmul,
        warps=tiles.warps,
        stages=tiles.stages,
        partials=target.scratch("split sums", (wanted, tiles.rows, tiles.outputs), torch.float32),
        finished=target.scratch("splits finished", (wanted,), torch.int32),
        ROWS=tiles.rows,
        OUTPUTS=tiles.outputs,
        DEPTH=tiles.depth,
        SPLITS=MOST_SPLITS if programs(fewest)[1] > 1 else 1,
        BY_QUADS=tiles.by_quads,
        PTX=target.tuning.ptx,
        **_arguments(target, x, panel, epilogue),
    )

    def step(rows: int) -> None:
        count, splits = programs(rows)
        launch(count * splits, rows, splits)

    return step


def _bind_decoded(target: Target, x: Tensor, panel: Panel, epilogue: Epilogue) -> Step:
    """Decodes a slice of the outputs into scratch memory, multiplies by it, and so on."""
    outputs, steps = len(panel.values), []
    size = 256 * pieces(outputs, 256 * pieces(outputs * panel.inputs, _DECODED))
    for start in range(0, outputs, size):
        part = panel.rows(slice(start, start + size))
        floats = target.scratch("decoded", (len(part.values), panel.inputs), x.dtype)
        decoded = attrs.evolve(part, scheme=Scheme(x.dtype), values=floats, scales=None)
        columns = slice(start >> panel.pairs, (start + size) >> panel.pairs)
        steps.append(
            (
                bind_dequantize(target, part, floats),
                len(floats),
                bind_library(target, x, decoded, epilogue.columns(columns)),
            )
        )

    def step(rows: int) -> None:
        for decode, count, multiply in steps:
            decode(count)
            multiply(rows)

    return step


def _bind_fp8(
    target: Target,
    x: Tensor,
    panel: Panel,
    epilogue: Epilogue,
    norm: Norm | None,
    selected: Tensor | None,
    tiles: Fp8Tiles,
) -> Step:
    capacity, layout, blocks = len(epilogue.out), _layout(panel), panel.scheme.fp8_blocks
    rounded = Prepared(
        target.scratch("input", (capacity, layout.groups * INPUT_GROUP), torch.float8_e4m3fn),
        target.scratch("input scales", (capacity,), torch.float32),
    )
    arguments = _arguments(target, rounded.values, panel, epilogue)
    launch = Launch(
        fp8_matmul,
        warps=tiles.warps,
        stages=tiles.stages,
        scales=rounded.scales,
        BLOCKS=blocks,
        ROWS=tiles.rows,
        OUTPUTS=tiles.outputs,
        DEPTH=min(_FP8_DEPTH, layout.finest) if blocks else _FP8_DEPTH,
        **arguments | {"codes": panel.values.view(torch.float8_e4m3fn)},
    )
    across = pieces(len(panel.values), tiles.outputs)
    return in_turn(
        bind_prepare(target, x, panel.scheme, rounded, norm, selected, panel.order),
        lambda rows: launch(pieces(rows, tiles.rows) * across, rows),
    )
