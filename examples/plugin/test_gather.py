from hexinfer_gather import GatherAdapter

from hexinfer.testing import AdapterContract


class TestGather(AdapterContract):
    adapter = GatherAdapter()
