"""Grouped and FP8 weights: how they lie on the device, and the matmuls that read them."""
