"""The `mxfp4` method, in which gpt-oss is published. It quantises the experts and nothing else."""

import attrs

from ...json_fields import Fields
from ..groups import MXFP4
from .schemes import Grouped, Quantization, modules_pattern


@attrs.frozen(kw_only=True)
class StackedMXFP4(Grouped):
    """One `_blocks` tensor has the codes of all a layer's experts, and `_scales` their scales."""


def read_mxfp4(config: Fields) -> Quantization:
    floats = config.texts("modules_to_not_convert")
    return Quantization(
        name="mxfp4",
        summary="the checkpoint's own MXFP4 experts",
        targets=((r"re:.*\.experts\.\d+\.", StackedMXFP4(format=MXFP4)),),
        ignore=(modules_pattern(floats),) if floats else (),
    )
