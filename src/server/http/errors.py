"""Failures, in OpenAI's shape."""

import json
from collections.abc import Mapping

from fastapi import Response

from ...domain import HexinferError, RequestError
from ...domain.requests.context import ContextLengthError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(HexinferError):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code or status

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ContextLengthError):
            return cls(400, str(error), code="context_length_exceeded")
        if isinstance(error, RequestError):
            return cls(400, str(error))
        return cls(500, "The server failed. Its log has the cause.")

    @property
    def body(self) -> dict[str, object]:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        return json_response(self.body, self.status, headers or _HEADERS.get(self.status))


def shut_down() -> ApiError:
    return ApiError(503, "The server shut down before the answer was complete.")


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    # Escaped to ASCII, so that a lone surrogate quoted from a request can still be sent.
    return Response(json.dumps(body, separators=(",", ":")), status, headers, "application/json")
