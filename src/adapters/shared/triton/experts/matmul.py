"""One layer of the experts, for the pairs of a token and an expert that a step has."""

from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from .....domain.model.experts import ExpertsSpec
from .....ports import Norm
from ..arguments import gains, matrix, triton_dtype
from ..groups.tuning import GroupsJob
from ..kernels.experts import grouped_matmul
from ..kernels.gemv import combined_gemv, pair_gemv
from ..kernels.groups.experts import expert_group_matmul, pair_group_gemv
from ..launch import Launch, Step, in_turn, pieces, power_of_two
from ..packing import Panel, Prepared, bind_prepare
from ..target import Target
from ..tuning import MatmulJob

_Arguments = dict[str, Any]
# `combined_gemv`'s outputs, and the most bytes in a row that its registers hold.
_COMBINED_OUTPUTS, _COMBINED_BYTES = 2, 4096


class Routes(NamedTuple):
    """Each pair's expert, and the pairs listed expert by expert."""

    experts: Tensor
    order: Tensor
    starts: Tensor
    counts: Tensor


class _Tiled(NamedTuple):
    launch: Launch
    rows: int
    outputs: int


class Layer(NamedTuple):
    """Both steps take a count of tokens. Only `grouped` needs the pairs listed by expert."""

    grouped: Step
    by_pair: Step | None


@attrs.frozen
class ExpertLayers:
    _target: Target
    _spec: ExpertsSpec
    _routes: Routes

    def bind(
        self,
        x: Tensor,
        stack: Panel,
        out: Tensor,
        norm: Norm | None = None,
        gate: Tensor | None = None,
        *,
        first: bool = False,
    ) -> Layer:
        """`x` has a row for each token or for each pair, and `out` and `gate` for each pair."""
        spec, outputs = self._spec, len(stack.values) // len(self._spec.held)
        prepared, prepare = self._prepared(x, stack, len(out), norm)
        shared = {
            "x": matrix(prepared.values),
            "bias": stack.bias,
            "gate": matrix(gate),
            "out": matrix(out),
            "SHARED": 1 if len(prepared.values) == len(out) else spec.chosen,
            "N": outputs,
            "PAIRS": stack.pairs,
            "GATE": spec if first else attrs.evolve(spec, relu2=False),
        }
        most_rows = self._busy_rows(len(out) // spec.chosen)
        own: _Arguments = {"ROUTED": not first}
        before_pairs = prepare
        if stack.scheme.layout:
            tiled, by_pair = self._bind_groups(prepared, stack, shared, own, most_rows)
        else:
            own["norm"] = None
            if not stack.scheme.inputs:
                own, before_pairs = own | {"x": matrix(x), "norm": gains(norm)}, []
            tiled, by_pair = self._bind_plain(prepared, stack, shared, own, most_rows)

        def grouped(tokens: int) -> None:
            launch, rows, across = tiled[max(n for n in tiled if n <= self._busy_rows(tokens))]
            pairs = tokens * spec.chosen
            launch(min(pairs, pairs // rows + len(spec.held)) * pieces(outputs, across))

        if by_pair is None:
            return Layer(in_turn(*prepare, grouped), None)
        programs = spec.chosen * pieces(outputs, by_pair.outputs)
        return Layer(
            in_turn(*prepare, grouped),
            in_turn(*before_pairs, lambda tokens: by_pair.launch(tokens * programs)),
        )

    def bind_combined(self, x: Tensor, down: Panel, shares: Tensor, out: Tensor) -> Step | None:
        """For a few tokens, adds the last layer's weighted results to `out`. It may decline."""
        spec, depth = self._spec, power_of_two(max(self._spec.inner, 256))
        plain = down.scales is None and down.bias is None and not down.scheme.rotated
        if not plain or depth * down.values.itemsize > _COMBINED_BYTES:
            return None
        launch = Launch(
            combined_gemv,
            warps=min(2, depth // 256),
            x=matrix(x),
            weights=down.values,
            experts=self._routes.experts,
            shares=shares,
            out=matrix(out),
            R=spec,
            OUTPUTS=_COMBINED_OUTPUTS,
            DEPTH=depth,
            PDL=self._target.tuning.pdl,
        )
        return lambda tokens: launch(tokens * pieces(spec.width, _COMBINED_OUTPUTS))

    def _prepared(
        self, x: Tensor, stack: Panel, pairs: int, norm: Norm | None
    ) -> tuple[Prepared, list[Step]]:
        scheme, scratch = stack.scheme, self._target.scratch
        if not (norm or scheme.inputs or scheme.rotated) and stack.order is None:
            return Prepared(x), []
        rows = len(x) if stack.order is None else pairs
        name = "pair" if rows == pairs else "token"
        dtype = torch.int8 if scheme.inputs else x.dtype
        prepared = Prepared(scratch(f"{name} input", (rows, x.shape[1]), dtype))
        if scheme.inputs:
            scales = scratch(f"{name} scales", (rows,), torch.float32)
            zeros = scratch(f"{name} zero points", (rows,), torch.int32)
            prepared = Prepared(prepared.values, scales, zeros)
        experts = None if stack.order is None else self._routes.experts
        prepare = bind_prepare(self._target, x, scheme, prepared, norm, None, stack.order, experts)
        each = self._spec.chosen if name == "pair" else 1
        return prepared, [lambda tokens: prepare(tokens * each)]

    def _busy_rows(self, tokens: int) -> int:
        """What a popular expert gets: twice the mean."""
        return min(tokens, pieces(2 * tokens * self._spec.chosen, self._spec.count))

    def _tiled(self, kernel: object, tiles: Any, **arguments: Any) -> _Tiled:
        launch = Launch(
            kernel,
            warps=tiles.warps,
            stages=tiles.stages,
            order=self._routes.order,
            starts=self._routes.starts,
            counts=self._routes.counts,
            COUNT=len(self._spec.held),
            COUNT_WIDTH=power_of_two(len(self._spec.held)),
            ROWS=tiles.rows,
            OUTPUTS=tiles.outputs,
            **arguments,
        )
        return _Tiled(launch, tiles.rows, tiles.outputs)

    def _by_pair(self, kernel: object, tiles: Any, **arguments: Any) -> _Tiled:
        launch = Launch(
            kernel,
            warps=tiles.warps,
            experts=self._routes.experts,
            OUTPUTS=tiles.outputs,
            PDL=self._target.tuning.pdl,
            **arguments,
        )
        return _Tiled(launch, 1, tiles.outputs)

    def _bind_plain(
        self, x: Prepared, stack: Panel, shared: _Arguments, pairs: _Arguments, most_rows: int
    ) -> tuple[dict[int, _Tiled], _Tiled | None]:
        tuning = self._target.tuning
        operand = x.values.dtype if x.values.dtype == stack.values.dtype else torch.float32
        if operand == torch.int8 and not tuning.int8_dot:
            operand = torch.float16
        # Even one token keeps this many outputs busy.
        job = MatmulJob(shared["N"] * self._spec.chosen, stack.inputs, operand.itemsize)
        shared |= {
            "scales": x.scales,
            "weights": stack.values,
            "weight_scales": stack.scales,
            "K": stack.inputs,
        }
        tiled = {}
        for fewest, wish in tuning.matmuls(job).items():
            if fewest <= most_rows:
                tiles = tuning.fit_matmul(job, wish)
                own = {"OPERAND": triton_dtype(operand), "DEPTH": tiles.depth // operand.itemsize}
                own["LAUNCH_DEPENDENTS"] = tuning.pdl
                tiled[fewest] = self._tiled(grouped_matmul, tiles, **own, **shared)
        if (row := tuning.expert_gemv(attrs.evolve(job, normed=pairs["norm"] is not None))) is None:
            return tiled, None
        depth = row.depth // stack.values.itemsize
        return tiled, self._by_pair(pair_gemv, row, DEPTH=depth, **shared | pairs)

    def _bind_groups(
        self, x: Prepared, stack: Panel, shared: _Arguments, pairs: _Arguments, most_rows: int
    ) -> tuple[dict[int, _Tiled], _Tiled | None]:
        tuning, layout = self._target.tuning, stack.scheme.layout
        assert layout
        job = GroupsJob(shared["N"] * self._spec.chosen, layout, x.values.itemsize)
        shared |= {"codes": stack.values, "factors": stack.scales, "L": layout}
        tiled = {}
        for fewest, wish in tuning.groups.matmuls(job).items():
            if fewest <= most_rows:
                tiles = tuning.fit_groups(job, wish)
                own = {"DEPTH": tiles.depth, "BY_QUADS": tiles.by_quads, "PTX": tuning.ptx}
                tiled[fewest] = self._tiled(expert_group_matmul, tiles, **own, **shared)
        if (row := tuning.groups.gemv(job)) is None:
            return tiled, None
        return tiled, self._by_pair(pair_group_gemv, row, THREADS=32 * row.warps, **shared | pairs)
