import re
from pathlib import Path


def resident_bytes(field="VmRSS"):
    """`VmHWM` is the peak."""
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10
