"""Keeping web pages from elsewhere off a server that has no key.

CORS only hides an answer: a browser still sends a plain-text POST. But it names the page in the
`Origin` of every POST, and a page can set neither that nor `Sec-Fetch-Site`.
"""

import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ...domain.checks import brief
from .errors import ApiError

_EXTENSIONS = ("chrome-extension://", "moz-extension://", "safari-web-extension://")
_FIXED_HOST = re.compile(r"(localhost|[0-9.]+|\[[0-9a-f:.]+\])(:[0-9]+)?")


def foreign_origin(headers: Headers) -> str | None:
    """The page that sent a request, unless it came from the address that it calls."""
    origin, host = headers.get("origin"), headers.get("host", "")
    if origin is None or origin.startswith(_EXTENSIONS):
        return None
    # Anyone can point their own name at this machine (DNS rebinding), but not over HTTPS.
    # Browsers send Sec-Fetch-Site only there and to loopback, and a proxy leaves it as it is.
    if headers.get("sec-fetch-site") == "same-origin" or origin == f"https://{host}":
        return None
    return None if origin == f"http://{host}" and _FIXED_HOST.fullmatch(host) else origin


class RefuseForeignPages:
    def __init__(self, app: ASGIApp, allowed: Collection[str]) -> None:
        self._app, self._allowed = app, allowed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = foreign_origin(Headers(scope=scope)) if scope["type"] == "http" else None
        if origin is None or origin in self._allowed or "*" in self._allowed:
            await self._app(scope, receive, send)
        else:
            cure = "List it in the server's --allowed-origins, or set --api-key."
            refusal = ApiError(403, f"A web page from {brief(origin)} may not call. {cure}")
            await refusal.send(scope, receive, send)
