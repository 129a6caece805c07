"""Tensor parallelism, behind the ports that a graph binds."""
