"""`serve --data-parallel-size`: a server process for each replica, and a router before them."""

import contextlib
import multiprocessing
import os
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import attrs
from starlette.types import ASGIApp

from ..adapters.io.progress import no_progress, terminal_progress
from ..domain import HexinferError
from ..server.http.listener import Listener, ListenerSettings
from ..server.monitoring.requests import is_not_relayed, request_log
from ..server.router.app import build_router
from ..server.settings import RouterSettings
from ..wiring.placement import Placement, place_replicas
from .listening import logs
from .notes import show_notes
from .service import Service

_EXIT_SECONDS = 10


class _Child(NamedTuple):
    process: BaseProcess
    reports: Connection

    def report(self) -> Any:
        try:
            said = self.reports.recv()
        except EOFError:
            self.process.join()
            raise HexinferError(
                f"{self.process.name} ended with status {self.process.exitcode} as it started. "
                "Its own message, if it left one, is above."
            ) from None
        if isinstance(said, HexinferError):
            raise said
        return said


def open_replicas(
    service: Service, router: ListenerSettings, resources: contextlib.ExitStack
) -> ASGIApp:
    """Returns once all are ready. They end with `resources`, or with this process."""
    children: list[_Child] = []
    resources.callback(_stop, children)
    children.append(_start("The planner", _place, service))
    places, settings = children[0].report(), service.settings
    children[0].process.join()
    children[:] = []
    # They drain as the router does, since systemd sends its SIGTERM to every process.
    listening = attrs.evolve(router, host="127.0.0.1", port=0, certificate=None, private_key=None)
    for number, place in enumerate(places):
        children.append(_start(f"Replica {number}", _serve, service, place, number, listening))
    ready: dict[object, tuple[str, int]] = {}
    while waiting := {child.reports: child for child in children if child.reports not in ready}:
        for reports in waiting.keys() & wait(list(waiting)):
            ready[reports] = waiting[reports].report()
    urls, sizes = zip(*(ready[child.reports] for child in children), strict=True)
    # The replicas share this log, and their lines have the tokens.
    request_log.addFilter(is_not_relayed)
    resources.callback(request_log.removeFilter, is_not_relayed)
    return build_router(
        RouterSettings(
            replicas=urls,
            api_keys=settings.api_keys,
            allowed_origins=settings.allowed_origins,
            root_path=settings.root_path,
            max_body_bytes=sizes[0],
        )
    )


def _start(name: str, work: Callable[..., None], *arguments: object) -> _Child:
    # The arguments, which hold the keys, go through a pipe and show in no list of processes.
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_run, args=(work, theirs, *arguments), name=name)
    with theirs:
        process.start()
    return _Child(process, ours)


def _stop(children: list[_Child]) -> None:
    for child in children:
        child.process.terminate()
    for child in children:
        child.process.join(_EXIT_SECONDS)
        child.process.kill()
        child.process.join()


def _run(work: Callable[..., None], reports: Connection, *arguments: object) -> None:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(0)

    os.setsid()  # a terminal's Ctrl-C is for the router, which first lets open requests finish
    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        work(reports, *arguments)
    except HexinferError as error:
        reports.send(HexinferError(str(error)))


def _place(reports: Connection, service: Service) -> None:
    reports.send(place_replicas(service.settings.model, service.options))


def _serve(
    reports: Connection,
    service: Service,
    place: Placement,
    number: int,
    listening: ListenerSettings,
) -> None:
    place.take()
    name, own = f"Replica {number}", attrs.evolve(service.settings, root_path="")
    service = attrs.evolve(service, options=place.options, settings=own)
    show_notes(f"{name}: ")
    with (
        logs(requests=service.logs_requests, rates=service.logs_rates, prefix=f"{name}: "),
        Listener(listening) as listener,
        contextlib.ExitStack() as resources,
    ):
        app, most = service.open(resources, no_progress if number else terminal_progress)
        reports.send((listener.url, most))
        listener.serve(app, f"{name}, process {os.getpid()}, is on")
