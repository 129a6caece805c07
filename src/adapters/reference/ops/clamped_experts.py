"""Experts with a clamped gate and biases. The experts op reads both from what it is given."""

from .experts import create

__all__ = ["create"]
