"""A model bound to its cache and buffers, and the steps that run on it."""
