import os

import pytest

from hexinfer.adapters.distributed.launcher import confine_to_accelerators
from hexinfer.adapters.shared.host import host_facts, share_cpus
from hexinfer.domain.units import GIB


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/a/b", {"a/b/memory.max": 8 * GIB, "a/b/memory.high": 4 * GIB}),
        ("0::/a/b", {"a/b/memory.max": 4 * GIB, "a/b/memory.high": "max"}),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.high": 4 * GIB}),
        ("4:memory:/a", {"memory/memory.stat": f"rss 1\nhierarchical_memory_limit {4 * GIB}"}),
    ],
    ids=["high", "max", "a_parents_high", "v1_hidden_parent"],
)
def test_a_cpus_memory_is_the_lowest_of_its_cgroups_limits(tmp_path, membership, limits):
    files = {
        "proc/meminfo": f"MemTotal: {64 << 20} kB\nMemAvailable: {60 << 20} kB",
        "proc/self/cgroup": membership,
        **{f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()},
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    facts = host_facts(root=tmp_path)
    assert (facts.total_memory, facts.free_memory) == (4 * GIB, 4 * GIB)


@pytest.mark.parametrize(
    ("count", "shares"),
    [(2, [[0, 4, 2, 6], [1, 5, 3, 7]]), (3, [[0, 4], [2, 6], [1, 5]]), (5, [[]] * 5)],
)
def test_replicas_get_whole_cores_of_one_numa_node(tmp_path, monkeypatch, count, shares):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(8)))
    for cpu in range(8):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}"
        for name in ("topology", f"node{cpu % 2}"):
            (folder / name).mkdir(parents=True)
        (folder / "topology/thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    assert share_cpus(count, tmp_path) == shares


def test_a_replica_sees_its_own_of_the_visible_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,GPU-a,5,4")
    monkeypatch.setenv("ZE_AFFINITY_MASK", "")
    confine_to_accelerators(range(2, 4))
    assert (os.environ["CUDA_VISIBLE_DEVICES"], os.environ["ZE_AFFINITY_MASK"]) == ("5,4", "2,3")
