"""Whether the SYCL extension can be loaded. Beside the wrong runtime, trying would crash."""

import importlib
import json
import re
from pathlib import Path

from ...domain.errors import one_line

_RECORD = "_sycl_build.json"
_RECORD_VERSION = 1
_MAPS = Path("/proc/self/maps")


def extension_lacks() -> str | None:
    """What keeps it from loading, with the cure. None once it is loaded."""
    import torch  # an XPU build loads its SYCL runtime here

    wanted = int(torch.version.xpu or 0)
    compiler = f"icpx {_release(wanted)}" if wanted else "icpx"
    if problem := _mismatch(wanted) or _load():
        return f"its SYCL kernels, which {problem}; reinstall hexinfer with {compiler} on PATH"
    return None


def _mismatch(torch_compiler: int) -> str | None:
    # An editable install keeps what it built in a second folder.
    folders = importlib.import_module(__package__).__path__
    path = next((path for each in folders if (path := Path(each, _RECORD)).exists()), None)
    if path is None:
        return "are not built"
    try:
        record = json.loads(path.read_bytes())
        if record["version"] != _RECORD_VERSION:
            return "were built by another version of hexinfer"
        libsycl, compiler = int(record["libsycl"]), int(record["compiler"])
        loaded = {int(major) for major in re.findall(rb"/libsycl\.so\.(\d+)", _MAPS.read_bytes())}
    except (OSError, ValueError, LookupError, TypeError) as error:
        return f"cannot be matched to torch's runtime ({one_line(error)})"
    if others := loaded - {libsycl}:
        return f"were built for libsycl {libsycl}, while torch uses libsycl {min(others)}"
    # A runtime serves older compilers, and no newer one.
    if 0 < torch_compiler // 100 < compiler // 100:
        return f"were built by icpx {_release(compiler)}, which is newer than torch's runtime"
    return None


def _load() -> str | None:
    try:
        importlib.import_module("._sycl", __package__)
    except ImportError as error:
        return f"do not load ({one_line(error)})"
    return None


def _release(number: int) -> str:
    """20250302 is a build of 2025.3."""
    return f"{number // 10_000}.{number // 100 % 100}"
