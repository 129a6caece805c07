"""Kernels for one generation of NVIDIA's GPUs, in Gluon, Triton's lower-level language."""
