"""The grammar port, over llguidance, which is imported when the first grammar comes."""

from .compiler import LLGuidanceCompiler

__all__ = ["LLGuidanceCompiler"]
