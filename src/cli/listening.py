"""The flags that `serve` and `route` share, and their log."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from ..domain import HexinferError
from ..domain.checks import brief
from .flag import choice, flag, seconds, size

_LOG_LEVELS = ("critical", "error", "warning", "info", "debug", "trace")


def _keys(name: str, keys: Sequence[str]) -> Sequence[str]:
    if not all(keys):
        raise HexinferError(f"{name} is empty. Give a key, or leave the flag out.")
    return keys


def _root_path(name: str, path: str) -> str:
    if path and not path.startswith("/"):
        raise HexinferError(f"{name} must begin with a slash, as /llm does, not {brief(path)}.")
    return path.rstrip("/")


def key_flag(description: str) -> Any:
    return flag(description, read=_keys)


Config = Annotated[Path | None, flag("A YAML file of flags. The command line's replace them.")]
Host = Annotated[str, flag("0.0.0.0 lets other machines in.")]
Port = Annotated[int, flag("0 takes a free port.", min=0, max=65535)]
RootPath = Annotated[str, flag("The prefix under which a proxy serves it.", read=_root_path)]
MaxBodyBytes = Annotated[str, flag("The largest request.", read=size)]
KeepAlive = Annotated[
    float, flag("Seconds of silence after which a stream sends a keep-alive.", read=seconds)
]
ShutdownTimeout = Annotated[int, flag("Seconds that open requests get after SIGTERM.", min=0)]
Certificate = Annotated[Path | None, flag("Serve HTTPS.", exists=True)]
PrivateKey = Annotated[Path | None, flag("The certificate's key.", exists=True)]
LogLevel = Annotated[str, flag("The level of the web server's own log.", read=choice(*_LOG_LEVELS))]
NoRequestLog = Annotated[
    bool,
    flag("Write no line for each request.", "--disable-log-requests", "--no-enable-log-requests"),
]


@contextlib.contextmanager
def logs(*, requests: bool, rates: bool = False, prefix: str = "") -> Iterator[None]:
    web, activity = logging.getLogger("uvicorn"), logging.getLogger("hexinfer.activity")
    plain, timed = logging.StreamHandler(), logging.StreamHandler()
    timed.setFormatter(logging.Formatter(f"%(asctime)s {prefix}%(message)s", "%Y-%m-%d %H:%M:%S"))
    web.addHandler(plain)
    activity.addHandler(timed)
    activity.propagate = False
    for name, wanted in (("requests", requests), ("rates", rates)):
        activity.getChild(name).setLevel(logging.INFO if wanted else logging.WARNING)
    try:
        yield
    finally:
        web.removeHandler(plain)
        activity.removeHandler(timed)
        activity.propagate = True
        for name in ("requests", "rates"):
            activity.getChild(name).setLevel(logging.NOTSET)
