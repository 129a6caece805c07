"""Keeping the ranks of tensor parallelism in step."""
