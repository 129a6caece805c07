"""Rank 0 of a decode server: a thread for each configured peer keeps it paired, and pulls."""

import functools
import logging
import queue
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future

import attrs

from ....domain.checks import whole_number
from ....domain.errors import HexinferError
from ....domain.json_fields import Fields
from ....domain.kv_transfer.pairing import Address, Hello, read_id
from ....domain.planning.options import EngineOptions
from ....ports.connector import TransferName, TransferStats
from .handshake import call
from .link import Meeting
from .stats import StatsCounter
from .worker import Pairing, TransferWorker

_log = logging.getLogger("hexinfer")
_PING_SECONDS = 1
_RETRY_SECONDS = 0.5
_REFUSED_RETRY_SECONDS = 10
_LONGEST_REFUSAL = 400


@attrs.frozen
class _Pull:
    name: TransferName
    digest: str
    tokens: range
    blocks: Sequence[int]
    done: Future[None]


_Job = _Pull | TransferName | None
"""A name is released, and None is a ping."""


class DecodeConnector:
    def __init__(self, worker: TransferWorker, hello: Hello, options: EngineOptions) -> None:
        self._worker, self._hello, self._secret = worker, hello, options.kv_secret
        self._counter = StatsCounter(worker.rank)
        self._lock = threading.Lock()
        self._queues: dict[str, queue.SimpleQueue[_Job]] = {}
        self._unpaired: dict[str, Exception] = dict.fromkeys(
            options.kv_peers, ConnectionError("It has not answered yet.")
        )
        for peer in options.kv_peers:
            worker.spawn(functools.partial(self._keep_paired, peer))

    def pull(
        self, peer: str, name: TransferName, digest: str, tokens: range, blocks: Sequence[int]
    ) -> Future[None]:
        job = _Pull(name, digest, tokens, blocks, Future())
        job.done.set_running_or_notify_cancel()
        if not self._enqueue(peer, job):
            self._give_up(job, ConnectionError("Its prefill server is not paired with this one."))
        return job.done

    def decline(self, peer: str, name: TransferName) -> None:
        self._enqueue(peer, name)

    def unpaired(self) -> Mapping[str, Exception]:
        return self._unpaired.copy()

    def stats(self) -> TransferStats:
        return self._counter.read()

    def close(self) -> None:
        self._worker.closed.set()
        for peer in self._queues.copy():
            self._enqueue(peer, None)
        self._worker.close()

    def _enqueue(self, peer: str, job: _Job) -> bool:
        with self._lock:
            if jobs := self._queues.get(peer):
                jobs.put(job)
            return jobs is not None

    def _give_up(self, job: _Pull, error: Exception) -> None:
        self._counter.fail()
        job.done.set_exception(error)

    def _keep_paired(self, peer: str) -> None:
        pause, told = 0.0, ""
        while not self._worker.closed.wait(pause):
            try:
                engine_id, meeting = self._call(Address.parse("kv_peers", peer))
                with self._worker.pair(meeting) as pairing, self._counter.peer():
                    if told:
                        _log.warning("Paired with the prefill server %s.", peer)
                    told = ""
                    self._work(peer, engine_id, pairing)
            except Exception as error:
                # Its traceback would keep the group's sockets and threads.
                self._unpaired[peer] = error.with_traceback(None)
                pause = (
                    _RETRY_SECONDS if isinstance(error, ConnectionError) else _REFUSED_RETRY_SECONDS
                )
                if str(error) != told and not self._worker.closed.is_set():
                    told = str(error)
                    _log.warning("Not paired with the prefill server %s. %s", peer, error)

    def _call(self, address: Address) -> tuple[str, Meeting]:
        with call(address, self._secret) as channel:
            channel.say(self._hello.as_json())
            answer = channel.hear("The peer's answer")
        peer = Hello.read(answer)
        self._hello.check(peer)
        if refusal := _refusal(answer):
            raise refusal
        port = whole_number("The peer's port", answer.raw("port"), 1, 65535)
        meeting = Meeting(Address(channel.host, port), read_id(answer, "group"), peer.side)
        return peer.engine_id, meeting

    def _work(self, peer: str, engine_id: str, pairing: Pairing) -> None:
        """Ends only by raising, with every waiting pull failed."""
        jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        with self._lock:
            if self._queues.setdefault(engine_id, jobs) is not jobs:
                raise HexinferError("It is listed in --kv-peers under another name too. Keep one.")
        del self._unpaired[peer]
        try:
            while True:
                try:
                    job = jobs.get(timeout=_PING_SECONDS)
                except queue.Empty:
                    job = None
                if isinstance(job, _Pull):
                    self._pull(pairing, job)
                elif self._worker.closed.is_set():
                    raise ConnectionError("The engine is closed.")
                else:
                    pairing.say({"op": "release", **job._asdict()} if job else {"op": "ping"})
        finally:
            with self._lock:
                del self._queues[engine_id]
            while not jobs.empty():
                if isinstance(job := jobs.get(), _Pull):
                    self._give_up(job, ConnectionError("Its prefill server has gone."))

    def _pull(self, pairing: Pairing, job: _Pull) -> None:
        span = {"digest": job.digest, "first": job.tokens.start, "end": job.tokens.stop}
        refusal = None
        try:
            with self._counter.transfer(job.tokens):
                pairing.say({"op": "pull", **job.name._asdict(), **span})
                if refusal := _refusal(pairing.hear()):
                    raise refusal
                pairing.move(job.tokens, job.blocks)
        except Exception as error:
            _log.warning("A KV transfer failed, so its prompt is computed here. %s", error)
            job.done.set_exception(ConnectionError(str(error)))
            if error is not refusal:
                raise
        else:
            job.done.set_result(None)


def _refusal(answer: Fields) -> HexinferError | None:
    if not answer.has("refusal"):
        return None
    text = answer.text("refusal")[:_LONGEST_REFUSAL]
    return HexinferError(f"The peer refuses: {''.join(filter(str.isprintable, text))}")
