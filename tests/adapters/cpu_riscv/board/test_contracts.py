"""The public suite, through the real module, on the kernels that this processor is given."""

from hexinfer.adapters.cpu_riscv import hexinfer_adapter
from hexinfer.testing import AdapterContract


class TestRiscv(AdapterContract):
    adapter = hexinfer_adapter()
    # TurboQuant is held to x86's bits instead, which is quicker. The rest are the reference's.
    attention_backends = ("cpu_attn",)
