"""From a checkpoint's tensors to the kernels' weights."""
