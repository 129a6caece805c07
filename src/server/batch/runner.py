"""Posting a batch's lines to the application, in this process and with no socket."""

import asyncio
from collections.abc import Callable, Iterator

import httpx2
from starlette.types import ASGIApp

from ...domain import HexinferError
from ...domain.errors import one_line
from ..schema import JsonObject
from .input_file import Line, LineError, read_request
from .ledger import Ledger

Report = Callable[[Line, LineError | None], None]
_UNAVAILABLE = 503


async def run_lines(app: ASGIApp, ledger: Ledger, at_once: int, report: Report) -> None:
    """A slow line holds up no other: each of `at_once` tasks takes the next when its own ends."""
    transport, lines = httpx2.ASGITransport(app), ledger.pending()
    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(at_once):
                tasks.create_task(_work(transport, lines, ledger, report))
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


async def _work(
    transport: httpx2.ASGITransport, lines: Iterator[Line], ledger: Ledger, report: Report
) -> None:
    for line in lines:
        custom_id = response = None
        try:
            fields = line.fields()
            custom_id = ledger.custom_id(line, fields)
            response = await _post(transport, *read_request(fields))
            error = _error_in(response)
        except LineError as fault:
            error = fault
        ledger.record(line, custom_id, response, error)
        report(line, error)
        await asyncio.sleep(0)  # so that Ctrl-C is heard in a run of bad lines


async def _post(transport: httpx2.ASGITransport, url: str, body: bytes) -> JsonObject:
    request = httpx2.Request("POST", f"http://localhost{url}", content=body)
    try:
        response = await transport.handle_async_request(request)
        await response.aread()
    except Exception as error:
        raise LineError("server_error", f"It could not be answered: {one_line(error)}") from None
    finally:
        # The routes answer a cancellation with an error, which is no result.
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError
    if response.status_code == _UNAVAILABLE:
        raise HexinferError("The engine has failed. The same command goes on from here.")
    return {
        "status_code": response.status_code,
        "request_id": response.headers["x-request-id"],
        "body": response.json(),
    }


def _error_in(response: JsonObject) -> LineError | None:
    if response["status_code"] == 200:
        return None
    error = response["body"]["error"]
    hint = " Or list that name in --served-model-name." * (error["param"] == "model")
    code = error["code"] if isinstance(error["code"], str) else error["type"]
    return LineError(code, error["message"] + hint)
