from hexinfer.adapters.cuda import CudaAdapter
from hexinfer.testing import AdapterContract


class TestCuda(AdapterContract):
    adapter = CudaAdapter()
    attention_backends = ("triton_attn", "turboquant")
