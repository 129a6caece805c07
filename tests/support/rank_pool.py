"""Processes that serve as the ranks of one engine after another, and so import torch only once."""

import contextlib
import multiprocessing
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import torch

from hexinfer import EngineOptions
from hexinfer.adapters.distributed.group import TorchRanks
from hexinfer.adapters.distributed.launcher import Launch
from hexinfer.wiring import build as wiring

from . import kv_transfer
from .server import PATIENCE


@contextlib.contextmanager
def rank_processes(count):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "hexinfer.wiring"])
    processes = [ProcessPoolExecutor(1, context, _set_up) for _ in range(count)]
    try:
        yield processes
    finally:
        for each in processes:
            for process in each._processes.values():
                process.kill()
            each.shutdown()


class RemoteEngine:
    """One rank in each of `processes`."""

    def __init__(self, processes, model, **options):
        self._processes, self._folder = processes, tempfile.TemporaryDirectory()
        self._name = f"{self._folder.name}/store"
        options["tensor_parallel_size"] = len(processes)
        for rank, process in enumerate(processes):
            process.submit(_start, self._name, rank, str(model), options).result(PATIENCE)

    def call(self, function, *arguments):
        """`function(engine, *arguments)`, on rank 0."""
        return self._processes[0].submit(_call, self._name, function, arguments).result(PATIENCE)

    def last_kv(self, role):
        """One record for each rank."""
        return [process.submit(_take, role).result(PATIENCE) for process in self._processes]

    def close(self):
        for process in self._processes:
            process.submit(_stop, self._name).result(PATIENCE)
        self._folder.cleanup()


def address(engine):
    return engine.kv_transfer.address


def wait_for_peers(engine):
    engine.kv_transfer.wait_for_peers()


# The rest runs in the processes.
_place = threading.local()
_engines = {}
_recorder = kv_transfer.KVRecorder()


def _set_up():
    """Each rank is a thread, which believes that torchrun started it."""
    torch.set_num_threads(1)
    _recorder.__enter__()
    wiring.find_launch = lambda size: Launch(_place.rank, size, 0, size) if size > 1 else None
    wiring._join = lambda launch, options: TorchRanks(
        torch.distributed.FileStore(_place.name, -1),
        launch.rank,
        launch.size,
        neighbours=launch.size,
        host="127.0.0.1",
    )


def _start(name, rank, model, options):
    def build():
        _place.name, _place.rank = name, rank
        with contextlib.suppress(SystemExit):
            return wiring.build_engine(model, EngineOptions(**options))

    _engines[name] = ThreadPoolExecutor(1).submit(build)


def _call(name, function, arguments):
    return function(_engines[name].result(), *arguments)


def _take(role):
    return _recorder.take(role)


def _stop(name):
    if engine := _engines.pop(name).result():
        engine.close()
