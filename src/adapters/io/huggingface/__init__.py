"""Models as Hugging Face stores them, on the hub or in a folder."""

from .source import HuggingFaceModel

__all__ = ["HuggingFaceModel"]
