"""The servers behind a router: which are up, and which should take a request."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Iterator, Sequence

import httpx2

from ...domain import HexinferError
from ...domain.checks import brief
from .prefixes import SeenPrompts

_log = logging.getLogger("hexinfer")
_CHECK_SECONDS = 1
_HEALTH_SECONDS = 5
_MISSES_UNTIL_SILENT = 2
# A replica is overloaded past this many times the least busy one's requests, and some more: many
# for a conversation's next turn, and few for a prefix that others share, which each should hold.
_MOST_LOAD = 1.25
_MORE_FOR_A_TURN, _MORE_FOR_A_PREFIX = 8, 1


class Upstream:
    def __init__(self, role: str, url: str) -> None:
        self.role, self.url = role, url
        self.title = role if role == "replica" else f"{role} server"
        self.seen = SeenPrompts()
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
            _log.warning("The %s %s is up.", self.title, self.url)
        elif fault is not None and not self.down.is_set():
            self.down.set()
            self.seen.clear()  # it will come back with an empty cache
            _log.warning("The %s %s is down: %r", self.title, self.url, fault)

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
        self.role = role
        self.servers = [Upstream(role, url) for url in urls]
        self._turns = itertools.count(1)

    def candidates(self, prompt: Sequence[int] = ()) -> Iterator[Upstream]:
        """Each once. First those that are up, then by how much of the prompt they have seen unless
        they are overloaded, then the least busy, and equals in turn."""
        left = {server: server.seen.match(prompt) for server in self.servers}

        def rank(server: Upstream) -> tuple[int, ...]:
            least = min((each.busy for each in left if each.is_up()), default=0)
            more = _MORE_FOR_A_TURN if left[server].continues else _MORE_FOR_A_PREFIX
            seen = left[server].blocks if server.busy <= _MOST_LOAD * least + more else 0
            return server.down.is_set(), -seen, server.busy, server.last_turn

        while left:
            best = min(left, key=rank)
            del left[best]
            best.last_turn = next(self._turns)
            yield best


def checked_url(flag: str, text: str) -> str:
    with contextlib.suppress(httpx2.InvalidURL, ValueError):
        url = httpx2.URL(text if "://" in text else f"http://{text}")
        plain = not (url.query or url.fragment or url.userinfo)
        if url.scheme in ("http", "https") and url.host and plain and 0 < (url.port or 80) < 65536:
            return str(url).rstrip("/")
    raise HexinferError(f"{flag} takes URLs such as http://host:8000, not {brief(text)}.")
