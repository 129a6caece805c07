"""FP8 weights, and the `fp8` method of DeepSeek, Qwen, Mistral and AutoFP8."""

from typing import Self

import attrs

from ...dtypes import DType
from ...json_fields import Fields
from ..groups import GroupFormat, span_for
from .schemes import Quantization, modules_pattern
from .tiles import PER_TENSOR, Tile, Tiled, read_block


@attrs.frozen(kw_only=True)
class StoredFP8(Tiled):
    """`weight` is e4m3, and its scales are `weight_scale` or `weight_scale_inv`."""

    decoder = "fp8"

    fp8_inputs: bool

    @classmethod
    def of(cls, tile: Tile, *, fp8_inputs: bool) -> Self:
        form = GroupFormat(bits=8, fp8=True, group=span_for(tile.inputs), scales=DType.FLOAT32)
        return cls(format=form, tile=tile, fp8_inputs=fp8_inputs)


def read_fp8(config: Fields) -> Quantization:
    config.choice("fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
    config.choice("expert_dtype", ("fp8",), "fp8")
    config.choice("activation_scheme", ("dynamic", "static"), "dynamic")
    blocked = config.has("weight_block_size")
    tile = read_block(config, "weight_block_size") if blocked else PER_TENSOR
    floats = ("lm_head", *config.texts("modules_to_not_convert"), *config.texts("ignored_layers"))
    return Quantization(
        name="fp8",
        targets=(("Linear", StoredFP8.of(tile, fp8_inputs=True)),),
        ignore=(modules_pattern(floats),),
    )
