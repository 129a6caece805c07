"""Nemotron-H's experts, which have no gate. The experts op reads that from their spec."""

from .experts import create

__all__ = ["create"]
