"""The public suite, through the real module, on the kernels that this processor is given."""

from adapters.emulated.processor import ADAPTER

from hexinfer.testing import AdapterContract


class TestBoard(AdapterContract):
    adapter = ADAPTER
    # TurboQuant is held to x86's bits instead, which is quicker. The rest are the reference's.
    attention_backends = ("cpu_attn",)
