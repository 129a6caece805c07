"""Programmatic dependent launch (PDL): starting a kernel while the one before it still runs.

A decode step is hundreds of short kernels, and memory would idle between them. A kernel with a
PDL argument that is set is launched ahead of its inputs, and may read weights meanwhile, and what
the host wrote. Each of its programs must call `await_inputs`, or `share_inputs`, before it reads
anything else, writes anything or returns.

A kernel too short to hide the next one's launch calls `let_next_start` at once, so several may be
waiting in a row. One that streams weights leaves that to `await_inputs`: if all ran ahead, their
reads would slow the one whose turn it is.

One with LAUNCH_DEPENDENTS instead is launched as usual, and only lets the next one start early.
"""

import triton
import triton.language as tl


@triton.jit
def _control(INSTRUCTION: tl.constexpr):
    tl.inline_asm_elementwise(INSTRUCTION + " // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def let_next_start(LAUNCH_DEPENDENTS: tl.constexpr):
    if LAUNCH_DEPENDENTS:
        _control("griddepcontrol.launch_dependents;")


@triton.jit
def await_inputs(PDL: tl.constexpr):
    if PDL:
        _control("griddepcontrol.wait;")
    let_next_start(PDL)


@triton.jit
def share_inputs(PDL: tl.constexpr):
    """In place of `await_inputs`, after a kernel that let this one start once it had them too.

    Others may lie between the two, and all then run side by side. One program must still call
    `await_inputs` before it returns.
    """
    if PDL:
        _control("fence.acq_rel.gpu;")
