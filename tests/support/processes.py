"""Watching processes through /proc."""

import contextlib
import time
from pathlib import Path

from .server import wait_until

# "Within seconds", with room for a busy machine. A rank that merely timed out would take minutes.
SOON = 20


def status(pid):
    """The fields of /proc/PID/stat from the state on, or None once the process has ended."""
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
        return None if fields[0] == "Z" else fields


def workers_of(parent):
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        fields = status(path.name)
        if fields and int(fields[1]) == parent and b".worker" in (path / "cmdline").read_bytes():
            found.append(int(path.name))
    return sorted(found)


def assert_all_end(pids):
    deadline = time.monotonic() + SOON
    wait_until(lambda: not any(map(status, pids)) or time.monotonic() > deadline)
    assert not any(map(status, pids))
