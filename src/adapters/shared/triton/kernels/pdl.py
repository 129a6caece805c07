"""Starting a kernel while the one before it still runs, on GPUs that can.

A decode step is hundreds of short kernels, and memory would idle between them. A kernel with an
EARLY argument that is set is launched ahead of its inputs, and may read weights meanwhile. Each of
its programs must call `await_inputs` before it reads anything else, writes anything or returns.
A kernel with OVERLAP instead is launched as usual, and only lets the next one start early.
"""

import triton
import triton.language as tl


@triton.jit
def _control(INSTRUCTION: tl.constexpr):
    tl.inline_asm_elementwise(INSTRUCTION + " // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def let_next_start(OVERLAP: tl.constexpr):
    if OVERLAP:
        _control("griddepcontrol.launch_dependents;")


@triton.jit
def await_inputs(EARLY: tl.constexpr):
    """Only then may the next kernel start: running further ahead than one is slower."""
    if EARLY:
        _control("griddepcontrol.wait;")
    let_next_start(EARLY)
