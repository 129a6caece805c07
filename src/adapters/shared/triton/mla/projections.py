"""Binds the products that absorb the expansion into the queries, and expand the results."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs
from torch import Tensor

from .....domain.model.latent import LatentSpec
from .....ports import LayerCache
from ..arguments import Matrix, matrix
from ..kernels.mla.projections import project, store_and_project
from ..launch import (
    Launch,
    Step,
    by_rows,
    pieces,
    power_of_two,
)
from ..target import Target
from ..tuning import SMALLEST_TILE
from .arguments import Given, Sizes, value_scale
from .tuning import LatentJob


@attrs.frozen(kw_only=True)
class _Projection:
    heads: int
    inputs: int
    outputs: int
    x_head: int
    weights_head: int
    input_stride: int
    output_stride: int


@attrs.frozen(kw_only=True, eq=False)
class Absorbed:
    """What comes before and after attention over the latents, and what it is launched with."""

    sizes: Sizes
    job: LatentJob
    given: Given
    capacity: int
    absorb: Callable[..., Step]
    """Binds it, with the arguments of any write to the cache that is to share its launch."""
    expand: Step
    to_value: _Projection


def bind_projections(
    target: Target,
    sizes: Sizes,
    queries: Tensor,
    spec: LatentSpec,
    cache: LayerCache,
    out: Tensor,
    expansion: Tensor,
) -> Absorbed:
    capacity = min(len(queries), len(out))
    shape = (capacity, spec.heads * spec.latent_size)
    absorbed = target.scratch("absorbed", shape, queries.dtype)
    stride, scale = expansion.stride(0), value_scale(cache)
    to_latent = _Projection(
        heads=spec.heads,
        inputs=spec.key_size,
        outputs=spec.latent_size,
        x_head=spec.query_size,
        weights_head=(spec.key_size + spec.value_size) * stride,
        input_stride=stride,
        output_stride=1,
    )
    to_value = attrs.evolve(
        to_latent,
        inputs=spec.latent_size,
        outputs=spec.value_size,
        x_head=spec.latent_size,
        input_stride=1,
        output_stride=stride,
    )
    width = sizes.latent_width + sizes.rotary_width
    job = LatentJob(spec.heads, width, cache.planes["latent"].itemsize, queries.itemsize)
    bind = functools.partial(_bind_projection, target, job)
    return Absorbed(
        sizes=sizes,
        job=job,
        given=Given(
            absorbed=absorbed,
            queries=Matrix(queries, queries.stride(0)),
            score_scale=spec.scale * scale * math.log2(math.e),
            value_scale=scale,
        ),
        capacity=capacity,
        absorb=functools.partial(bind, queries, expansion, absorbed, to_latent),
        expand=bind(absorbed, expansion[spec.key_size :], out, to_value),
        to_value=to_value,
    )


def _bind_projection(
    target: Target,
    job: LatentJob,
    x: Tensor,
    weights: Tensor,
    out: Tensor,
    projection: _Projection,
    store: Mapping[str, Any] | None = None,
) -> Step:
    tuning = target.tuning

    def bind(rows: int, outputs: int, depth: int) -> Step:
        depth //= max(x.itemsize, weights.itemsize)
        launch = Launch(
            store_and_project if store else project,
            warps=4,
            stages=3,
            x=matrix(x),
            weights=weights,
            out=matrix(out),
            P=projection,
            ROWS=rows,
            OUTPUTS=outputs,
            DEPTH=min(depth, power_of_two(max(projection.inputs, SMALLEST_TILE))),
            **(store or {"PDL": tuning.pdl}),
        )
        across = projection.heads * pieces(projection.outputs, outputs)
        return lambda tokens: launch(pieces(tokens, rows) * across + bool(store) * tokens, tokens)

    tiles = tuning.latent.projections(job)
    return by_rows({fewest: bind(*tile) for fewest, tile in tiles.items()})
