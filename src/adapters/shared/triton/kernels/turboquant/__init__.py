"""The kernels that write and read TurboQuant's codes."""
