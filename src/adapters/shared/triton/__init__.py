"""Every op in Triton, for any GPU that has it. An adapter supplies the device and the tuning.

`runtime.triton_kernels` is the way in. This module, `declaration` and `graphs` need no triton.
"""
