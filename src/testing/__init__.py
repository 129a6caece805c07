"""The contracts of the ports, as a pytest suite for any adapter.

    class TestMyAdapter(AdapterContract):
        adapter = MyAdapter()

It needs pytest: `pip install hexinfer[testing]`.
"""

from .suite import AdapterContract

__all__ = ["AdapterContract"]
