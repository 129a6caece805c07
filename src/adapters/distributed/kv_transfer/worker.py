"""A server's own ranks in a transfer: rank 0 gives the orders, beside the step loop.

Orders go over a group that no peer is in. So when a peer dies, rank 0 still learns when each of
its ranks has stopped writing, and only then gives the blocks back.
"""

import atexit
import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

from ....domain.json_fields import Fields
from ....ports.connector import TransferStats
from .link import CONTROL_TAG, Link, Meeting, Rank
from .transport import FOREVER, PATIENCE, Group

_JOIN_TAG = 0


class TransferWorker:
    """The threads and links of one rank. `group` is None at size 1."""

    def __init__(self, rank: Rank, group: Group | None) -> None:
        self.rank, self.group = rank, group
        self.closed = threading.Event()
        self._lock = threading.Lock()
        self._joining = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._links: set[Link] = set()
        self._tags = itertools.count(_JOIN_TAG + 1)
        # Python aborts if it shuts down around a thread that is inside gloo.
        atexit.register(self.close)

    def spawn(self, work: Callable[[], None]) -> None:
        thread = threading.Thread(target=work, name="hexinfer-kv", daemon=True)
        with self._lock:
            if not self.closed.is_set():
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
                thread.start()

    @contextlib.contextmanager
    def link(self, meeting: Meeting) -> Iterator[Link]:
        link = Link(self.rank, meeting)
        try:
            with self._lock:
                if self.closed.is_set():
                    raise ConnectionError("The engine is closing.")
                self._links.add(link)
            yield link
        finally:
            with self._lock:
                self._links.discard(link)
            link.close()

    @contextlib.contextmanager
    def pair(self, meeting: Meeting) -> Iterator["Pairing"]:
        """On rank 0: links every rank with the peer's."""
        with self._joining:
            tag = next(self._tags)
            self.order(_JOIN_TAG, {"tag": tag, **meeting.as_json()})
        try:
            with contextlib.ExitStack() as stack:
                with self.awaiting(tag):
                    link = stack.enter_context(self.link(meeting))
                yield Pairing(self, link, tag)
        finally:
            with contextlib.suppress(ConnectionError):
                self.order(tag, {})

    def order(self, tag: int, values: Mapping[str, object]) -> None:
        if group := self.group:
            try:
                for other in range(1, group.size):
                    group.say(other, tag, values, FOREVER)
            except ConnectionError:
                self.closed.set()  # one of its own ranks has gone, so no pairing can work again
                raise

    @contextlib.contextmanager
    def awaiting(self, tag: int) -> Iterator[None]:
        """Whatever becomes of rank 0's part, waits for every other rank's report."""
        try:
            yield
        finally:
            group = self.group
            reports = [group.hear(n, tag, FOREVER) for n in range(1, group.size)] if group else []
        for number, report in enumerate(reports, 1):
            if report.has("error"):
                raise ConnectionError(f"On rank {number}: {report.text('error')}")

    def close(self) -> None:
        atexit.unregister(self.close)
        with self._lock:
            self.closed.set()
            groups = [link.group for link in self._links]
        for group in (*groups, *filter(None, [self.group])):
            group.close()
        for thread in self._threads:
            thread.join(2 * PATIENCE)


class Pairing:
    """Rank 0's view of one peer."""

    def __init__(self, worker: TransferWorker, link: Link, tag: int) -> None:
        self._worker, self._link, self._tag = worker, link, tag

    def say(self, values: Mapping[str, object]) -> None:
        self._link.group.say(self._link.first_peer, CONTROL_TAG, values)

    def hear(self, seconds: float = PATIENCE) -> Fields:
        return self._link.group.hear(self._link.first_peer, CONTROL_TAG, seconds)

    def move(self, tokens: range, blocks: Sequence[int]) -> None:
        """Once it returns or raises, no rank is using the blocks."""
        self._worker.order(self._tag, {"first": tokens.start, "end": tokens.stop, "blocks": blocks})
        with self._worker.awaiting(self._tag):
            self._link.move(tokens, blocks)


class Follower:
    """The connector of every rank but 0: a thread for each pairing, which does as it is told."""

    def __init__(self, worker: TransferWorker, group: Group) -> None:
        self._worker, self._group = worker, group
        worker.spawn(self._join_pairings)

    def stats(self) -> TransferStats:
        return TransferStats()

    def close(self) -> None:
        self._worker.close()

    def _join_pairings(self) -> None:
        with contextlib.suppress(ConnectionError):  # rank 0 has gone
            while True:
                order = self._group.hear(0, _JOIN_TAG, FOREVER)
                tag, meeting = order.count("tag"), Meeting.read(order)
                self._worker.spawn(functools.partial(self._follow, tag, meeting))

    def _follow(self, tag: int, meeting: Meeting) -> None:
        with contextlib.suppress(ConnectionError), contextlib.ExitStack() as stack:
            with self._reporting(tag):
                link = stack.enter_context(self._worker.link(meeting))
            # After a report of failure, the only order is the empty one that ends the pairing.
            while order := self._group.hear(0, tag, FOREVER):
                with self._reporting(tag):
                    tokens = range(order.count("first", low=0), order.count("end"))
                    link.move(tokens, order.counts("blocks"))

    @contextlib.contextmanager
    def _reporting(self, tag: int) -> Iterator[None]:
        report = {}
        try:
            yield
        except Exception as error:
            report["error"] = str(error)
        self._group.say(0, tag, report, FOREVER)
