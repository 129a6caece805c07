"""Rotary embeddings: their settings, and the tables that the kernels read."""
