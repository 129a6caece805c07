"""x86-64: AMX, AVX-512 VNNI, AVX-VNNI or AVX2 as the processor has them, and oneDNN."""

from ...ports import Adapter, hookimpl
from ..shared.native import NativeAdapter, native_platform


@hookimpl
def hexinfer_adapter() -> Adapter:
    return NativeAdapter(native_platform("cpu_x86", 10, onednn=True), machines=("x86_64", "amd64"))
