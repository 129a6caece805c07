"""A node for each op that a `forward` can call."""
