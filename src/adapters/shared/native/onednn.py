"""Loading the oneDNN module."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.metadata
from typing import TYPE_CHECKING

from ....domain.errors import UnavailableError

if TYPE_CHECKING:
    from ._onednn import Session


def open_session(threads: int) -> Session:
    try:
        # Intel's wheel puts the library where the loader does not look. Else it is the system's.
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            for file in importlib.metadata.files("onednn-cpu-gomp") or ():
                if file.name == "libdnnl.so.3":
                    ctypes.CDLL(str(file.locate()))
        from ._onednn import Session
    except (ImportError, OSError) as error:
        raise UnavailableError(
            f"The oneDNN backend is not installed ({error}). Run with --linear-backend native, "
            "or install oneDNN 3 and then reinstall hexinfer."
        ) from None
    return Session(threads)
