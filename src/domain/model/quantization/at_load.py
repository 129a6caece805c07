"""What `--quantization` makes of a float checkpoint."""

import attrs

from ...dtypes import DType
from ..groups import LARGEST_BLOCK, GroupFormat, Subscales
from ..spec import ModelSpec
from .schemes import W8A8, GroupedAtLoad, Quantization, Scheme

# A block's scale is a thousandth of its weights, which would be subnormal in float16.
W4 = GroupFormat(
    bits=4, signed=True, block=LARGEST_BLOCK, scales=DType.BFLOAT16, subscales=Subscales.INT8
)
W6 = attrs.evolve(W4, bits=6)
FP8 = GroupFormat(bits=8, fp8=True, group=LARGEST_BLOCK, scales=DType.FLOAT32)
FORMATS = (W4, W6, FP8)

_SCHEMES: dict[str, tuple[Scheme, str]] = {
    "w8a8": (W8A8(at_load=True), "rotated and quantised at load"),
    "w4a8": (
        GroupedAtLoad(format=W4, rotated=True),
        "rotated and made 4 bits at load, and the head 6",
    ),
    "fp8": (GroupedAtLoad(format=FP8), "made FP8 at load, with a scale for each output"),
}
METHODS = tuple(_SCHEMES)


def quantize_at_load(method: str, model: ModelSpec) -> Quantization:
    scheme, summary = _SCHEMES[method]
    # A float table and head would be a third of a small 4-bit model.
    tables = (table.name for table in model.tables)
    ends = (model.embedding, model.head.name, *tables) if method == "w4a8" else ()
    return Quantization(
        name=method,
        summary=summary,
        layers=dict.fromkeys(ends, GroupedAtLoad(format=W6)),
        targets=(("Linear", scheme),),
        ignore=(model.head.name,) if method == "fp8" else (),
    )


def with_head_at_load(quantization: Quantization, head: str) -> Quantization:
    scheme, _ = _SCHEMES["fp8" if quantization.name == "fp8" else "w8a8"]
    return attrs.evolve(quantization, layers={**quantization.layers, head: scheme})
