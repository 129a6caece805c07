"""The API key check."""

import hashlib
import hmac
from collections.abc import Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import ApiError

OPEN_PATHS = ("/health", "/ping", "/metrics")
KEY_HEADERS = (b"authorization", b"x-api-key")
OWNER_HEADER = b"x-hexinfer-owner"
"""A router that checks the keys tells servers that have none whose request it is."""
_OWNER = "hexinfer.owner"


class RequireKey:
    """Guards every path but a few, so that a new route is closed until someone opens it."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        # Digests are all one length, so comparing them does not give away a key's length.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in OPEN_PATHS or self._has_key(scope):
            await self._app(scope, receive, send)
        else:
            cure = "Send the server's key as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            await ApiError(401, cure).send(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        authorization, plain = (dict(scope["headers"]).get(name, b"") for name in KEY_HEADERS)
        scheme, _, bearer = authorization.partition(b" ")
        for key in (bearer if scheme.lower() == b"bearer" else b"", plain):
            offered = hashlib.sha256(key).digest()
            if sum(hmac.compare_digest(offered, digest) for digest in self._digests):
                scope[_OWNER] = offered.hex()
                return True
        return False


def owner_of(scope: Scope) -> str:
    """Stands for the key that let a request in. It is empty if none was needed."""
    return str(scope.get(_OWNER) or dict(scope["headers"]).get(OWNER_HEADER, b"")[:64].hex())
