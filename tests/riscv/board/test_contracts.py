"""The public suite, through the real module, on the kernels that this processor is given."""

from hexinfer.adapters.cpu_riscv import hexinfer_adapter
from hexinfer.testing import AdapterContract


class TestRiscv(AdapterContract):
    adapter = hexinfer_adapter()
    # The other one that it lists is the reference adapter's.
    attention_backends = ("cpu_attn", "turboquant")
