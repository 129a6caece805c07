"""Any other processor: the same kernels in plain C++, with the same results."""

from ...ports import Adapter, hookimpl
from ..shared.native import NativeAdapter, native_platform


@hookimpl
def hexinfer_adapter() -> Adapter:
    return NativeAdapter(native_platform("cpu_portable", -10, onednn=False), isa="portable")
