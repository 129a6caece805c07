"""Contracts as pytest suites: the ports' for any adapter, and transformers' for any family.

    class TestMyAdapter(AdapterContract):
        adapter = MyAdapter()

    class TestMyFamily(FamilyContract):
        model_type = "mine"

They need the `testing` extra, and the second needs transformers too.
"""

from .family import FamilyContract
from .suite import AdapterContract

__all__ = ["AdapterContract", "FamilyContract"]
