"""The API key check."""

import hashlib
import hmac
from collections.abc import Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import ApiError

_OPEN_PATHS = ("/health", "/metrics")
_OWNER = "hexinfer.owner"


class RequireKey:
    """Guards every path but two, so that a new route is closed until someone opens it."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        # Digests are all one length, so comparing them does not give away a key's length.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in _OPEN_PATHS or self._has_key(scope):
            await self._app(scope, receive, send)
        else:
            refusal = ApiError(401, "Send the server's key as `Authorization: Bearer KEY`.")
            await refusal.response()(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        offered = hashlib.sha256(key).digest()
        matches = sum(hmac.compare_digest(offered, digest) for digest in self._digests)
        scope[_OWNER] = offered.hex()
        return scheme.lower() == b"bearer" and matches > 0


def owner_of(scope: Scope) -> str:
    """Stands for the key that let a request in. It is empty on a server that has none."""
    return str(scope.get(_OWNER, ""))
