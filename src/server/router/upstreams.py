"""The servers behind a router: which are up, and which is the least busy."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Iterator, Sequence

import httpx2

from ...domain import HexinferError
from ...domain.checks import brief

_log = logging.getLogger("hexinfer")
_CHECK_SECONDS = 1
_HEALTH_SECONDS = 5
_MISSES_UNTIL_SILENT = 2


class Upstream:
    def __init__(self, role: str, url: str) -> None:
        self.role, self.url = role, url
        self.busy = 0
        self.last_turn = 0
        self.down = asyncio.Event()
        self.silent = asyncio.Event()
        """Frozen or cut off: it closes no connection, so its requests would wait for ever."""

    def is_up(self) -> bool:
        return not self.down.is_set()

    def mark(self, fault: object | None) -> None:
        if fault is None and self.down.is_set():
            self.down.clear()
            _log.warning("The %s server %s is up.", self.role, self.url)
        elif fault is not None and not self.down.is_set():
            self.down.set()
            _log.warning("The %s server %s is down: %r", self.role, self.url, fault)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self.busy += 1
        try:
            yield
        finally:
            self.busy -= 1

    async def watch(self, client: httpx2.AsyncClient) -> None:
        misses = 0
        while True:
            try:
                answer = await client.get(f"{self.url}/health", timeout=_HEALTH_SECONDS)
                self.mark(None if answer.is_success else f"/health says {answer.status_code}")
                misses = 0
                self.silent.clear()
            except httpx2.HTTPError as error:
                self.mark(error)
                misses += bool(misses) or isinstance(error, httpx2.TimeoutException)
                if misses >= _MISSES_UNTIL_SILENT:
                    self.silent.set()
            await asyncio.sleep(_CHECK_SECONDS)


class Pool:
    def __init__(self, role: str, urls: Sequence[str]) -> None:
        self.servers = [Upstream(role, url) for url in urls]
        self._turns = itertools.count(1)

    def candidates(self) -> Iterator[Upstream]:
        """Each once: those that are up first, the least busy of them first, and equals in turn."""
        left = list(self.servers)
        while left:
            best = min(left, key=lambda each: (each.down.is_set(), each.busy, each.last_turn))
            left.remove(best)
            best.last_turn = next(self._turns)
            yield best


def checked_url(flag: str, text: str) -> str:
    with contextlib.suppress(httpx2.InvalidURL, ValueError):
        url = httpx2.URL(text if "://" in text else f"http://{text}")
        plain = not (url.query or url.fragment or url.userinfo)
        if url.scheme in ("http", "https") and url.host and plain and 0 < (url.port or 80) < 65536:
            return str(url).rstrip("/")
    raise HexinferError(f"{flag} takes URLs such as http://host:8000, not {brief(text)}.")
