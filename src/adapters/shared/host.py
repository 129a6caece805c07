"""This machine's memory and cores, as far as the process may use them."""

import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from ...domain.planning.budget import host_memory_total
from ...domain.platform.declaration import DeviceFacts
from ...domain.units import MIB

HOST_OVERHEAD = 320 * MIB
"""Python, torch, the tokenizer and the kernels' scratch space."""
_CPU = "sys/devices/system/cpu/cpu{}"


def host_facts(isa: str | None = None, root: Path = Path("/")) -> DeviceFacts:
    ram = _meminfo(root, "MemTotal") or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    total = host_memory_total(ram, list(_memory_limits(root)))
    free = _meminfo(root, "MemAvailable")
    model = re.search(r"^model name\s*: (.+)$", _read(root / "proc/cpuinfo"), re.MULTILINE)
    return DeviceFacts(
        name=model[1] if model else f"{platform.machine()} CPU",
        total_memory=total,
        free_memory=free and min(free, total),
        isa=isa,
        cores=max(1, min([len(_cores(root)), *_cpu_quotas(root)])),
    )


def share_cpus(count: int, root: Path = Path("/")) -> list[list[int]]:
    """Equal runs of whole cores, one NUMA node after another. Empty ones, if cores are too few."""

    def node(core: list[int]) -> list[str]:
        return [each.name for each in (root / _CPU.format(core[0])).glob("node*")]

    cores = sorted(_cores(root), key=node)
    each = len(cores) // count
    starts = (number * len(cores) // count for number in range(count))
    return [[cpu for core in cores[start : start + each] for cpu in core] for start in starts]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _meminfo(root: Path, key: str) -> int | None:
    found = re.search(rf"^{key}:\s*(\d+) kB", _read(root / "proc/meminfo"), re.MULTILINE)
    return int(found[1]) << 10 if found else None


def _cgroup_files(root: Path, controller: str, v2_name: str, v1_name: str) -> Iterator[Path]:
    """In this process's group and each above it, since any of them may set the limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount, relative = root / "sys/fs/cgroup" / controllers, Path(group.lstrip("/"))
        for folder in (relative, *relative.parents):
            yield mount / folder / (v1_name if controllers else v2_name)


def _memory_limits(root: Path) -> Iterator[int]:
    for path in _cgroup_files(root, "memory", "memory.max", "memory.limit_in_bytes"):
        # Past memory.high, the kernel throttles a process until it all but stops.
        limits = [_read(path), _read(path.with_name("memory.high"))]
        # In version 1, this shows the limit of a parent that a container cannot see.
        stat = _read(path.with_name("memory.stat"))
        limits += re.findall(r"^hierarchical_memory_limit (\d+)$", stat, re.MULTILINE)
        yield from (int(limit) for limit in limits if limit.isdigit())


def _cpu_quotas(root: Path) -> Iterator[int]:
    for path in _cgroup_files(root, "cpu", "cpu.max", "cpu.cfs_quota_us"):
        numbers = f"{_read(path)} {_read(path.with_name('cpu.cfs_period_us'))}".split()
        if len(numbers) == 2 and all(number.isdigit() for number in numbers):
            yield math.floor(int(numbers[0]) / int(numbers[1]))


def _cores(root: Path) -> list[list[int]]:
    """Each usable physical core's hardware threads."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores: dict[object, list[int]] = {}
    for cpu in sorted(affinity(0) if affinity else range(os.cpu_count() or 1)):
        siblings = _read(root / _CPU.format(cpu) / "topology/thread_siblings_list")
        cores.setdefault(siblings or cpu, []).append(cpu)
    return list(cores.values())
