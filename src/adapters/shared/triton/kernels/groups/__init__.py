"""The kernels for grouped and FP8 weights. `L` is always their `GroupLayout`."""
