"""The binding to the C++ kernels, which every CPU adapter shares."""

from .adapter import NativeAdapter, native_platform, usable_isas

__all__ = ["NativeAdapter", "native_platform", "usable_isas"]
