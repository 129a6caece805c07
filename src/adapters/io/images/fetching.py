"""Fetching an image, from allowed hosts alone."""

import time
from collections.abc import Callable, Collection

import httpx2

from ....domain.checks import brief
from ....domain.errors import RequestError

_SECONDS = 20
_MOST_REDIRECTS = 5
# A compressed answer could grow past the limit in one piece. Some hosts refuse a nameless client.
_HEADERS = {"Accept-Encoding": "identity", "User-Agent": "hexinfer"}


def fetch(url: str, domains: Collection[str], check_bytes: Callable[[int], None]) -> bytes:
    """A domain is a host, on any port, or a host and a port."""
    deadline = time.monotonic() + _SECONDS
    try:
        target = httpx2.URL(url)
        for _ in range(1 + _MOST_REDIRECTS):
            _check_host(target, domains)
            with httpx2.stream("GET", target, headers=_HEADERS, timeout=_left(deadline)) as answer:
                if answer.next_request is None:
                    return _body(answer, deadline, check_bytes)
                target = answer.next_request.url
        problem = f"it redirects over {_MOST_REDIRECTS} times"
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        problem = str(error).rstrip(".") or type(error).__name__
    raise RequestError(f"Cannot fetch the image {brief(url)}: {problem}.")


def _check_host(url: httpx2.URL, domains: Collection[str]) -> None:
    port = url.port or (443 if url.scheme == "https" else 80)
    host = f"[{url.host}]" if ":" in url.host else url.host
    if url.scheme not in ("http", "https") or not {host, f"{host}:{port}"} & set(domains):
        place = f"{host}:{port}" if url.port else host
        raise RequestError(
            f"Images are not fetched from {brief(place)}. Send a data: URL, or add the host to "
            "--allowed-media-domains."
        )


def _body(answer: httpx2.Response, deadline: float, check_bytes: Callable[[int], None]) -> bytes:
    if not answer.is_success:
        raise httpx2.HTTPError(f"its host answered {answer.status_code}")
    if answer.headers.get("content-encoding", "").lower() in ("gzip", "deflate", "br", "zstd"):
        raise httpx2.HTTPError("its host compresses it, though asked not to. Send a data: URL")
    if (declared := answer.headers.get("content-length", "")).isdecimal():
        check_bytes(int(declared))
    body = bytearray()
    for piece in answer.iter_raw():
        body += piece
        check_bytes(len(body))
        _left(deadline)
    return bytes(body)


def _left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise httpx2.TimeoutException(f"it took over {_SECONDS} seconds")
    return left
