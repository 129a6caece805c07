"""Gemma 4's experts. The experts op reads what sets them apart from what it is given."""

from .experts import create

__all__ = ["create"]
