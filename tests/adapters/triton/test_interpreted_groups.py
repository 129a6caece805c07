"""Grouped weights as NVIDIA's GPUs read them. test_interpreted.py has the portable way."""

import pytest

from hexinfer.adapters.shared.triton.groups.tuning import (
    Fp8Tiles,
    GroupGemvTiles,
    GroupTiles,
    GroupTuning,
)
from hexinfer.adapters.shared.triton.tuning import Tuning
from hexinfer.testing import AdapterContract
from hexinfer.testing.contracts.groups import GroupsContract
from support.ptx import emulate_ptx
from support.triton_ops import host_adapter

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


class EveryKernel(GroupTuning):
    """The contracts' few rows reach each of them."""

    def matmuls(self, job):
        return {1: GroupTiles(16, 32, 256, warps=4, stages=2)}

    def gemv(self, job):
        return GroupGemvTiles(32, warps=1)

    def library_rows(self, job):
        return 18

    def fp8_matmuls(self, job, *, blocks):
        return (Fp8Tiles(18, 64, 64, warps=4, stages=2),)


@pytest.fixture(autouse=True)
def ptx(monkeypatch):
    emulate_ptx(monkeypatch)


class TestAssembly(AdapterContract):
    adapter = host_adapter(
        Tuning(shared_memory=64 << 10, processors=4, ptx=True, groups=EveryKernel())
    )
    dtypes = ("float16",)


for name in set(dir(AdapterContract)) - set(dir(GroupsContract)):
    if name.startswith("test_"):
        setattr(TestAssembly, name, None)
