import pytest

from hexinfer.adapters.shared.host import host_facts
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
