"""What a platform declares for these kernels, and what they need of the machine."""

import os
import shutil
from importlib.util import find_spec

import attrs

from ....domain.dtypes import DENSE_KV_DTYPES, Layout
from ....domain.errors import UnavailableError
from ....domain.model.spec import AttentionKind
from ....domain.platform.declaration import (
    REFERENCE_MLA,
    AttentionBackendSpec,
    DeviceFacts,
    LinearBackendSpec,
    WeightFormat,
)
from ..op_table import op_names
from . import ops


def _max_float32_head_size(device: DeviceFacts) -> int | None:
    """A wider head's smallest tile takes 98 KiB of shared memory, which NVIDIA has from sm_80."""
    return None if (device.cuda_capability or (0, 0)) >= (8, 0) else 256


TRITON_OPS = op_names(ops)
TRITON_LINEAR = LinearBackendSpec(name="native", weight_formats=tuple(WeightFormat))
TRITON_ATTENTION = AttentionBackendSpec(
    name="triton_attn",
    kv_dtypes=DENSE_KV_DTYPES,
    layouts=(Layout.NHD, Layout.HND),
    prefix_lm=True,
    softcap=True,
    sinks=True,
    max_head_size=512,
    max_float32_head_size=_max_float32_head_size,
)
TRITON_MLA = attrs.evolve(REFERENCE_MLA, name="triton_mla", max_head_size=512 + 64)
MLA_SPARSE = attrs.evolve(TRITON_MLA, name="mla_sparse", kind=AttentionKind.SPARSE_MLA)

_OLDEST = (3, 6)


def require_triton() -> None:
    """For the `probe` of an adapter that has found its GPU."""
    if problem := _problem():
        raise UnavailableError(f"a GPU is present, and {problem}", hardware_present=True)


def _problem() -> str | None:
    cure = "install torch 2.10 or later for this GPU, which brings triton 3.6 or later"
    # A folder that is merely named triton has no origin.
    if (found := find_spec("triton")) is None or found.origin is None:
        return f"triton is not installed; {cure}"
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST:
        return f"triton {triton.__version__} is too old; {cure}"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "triton needs a C compiler; install gcc"
    return None
