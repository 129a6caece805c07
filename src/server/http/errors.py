"""Failures, in the shape of the API that was called."""

import json
from collections.abc import Mapping

from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from ...domain import HexinferError, RequestError
from ...domain.errors import RankError
from ...domain.requests.context import ContextLengthError

ANTHROPIC_PATH = "/v1/messages"
RESPONSES_PATH = "/v1/responses"
THREAD_NOT_FOUND = "thread_not_found"
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
_ANTHROPIC_TYPES = _TYPES | {413: "request_too_large"}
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
    def of(cls, error: Exception, path: str) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ContextLengthError):
            # Anthropic's clients look for these words, and shorten the conversation.
            words = f"prompt is too long: {error.tokens} tokens > {error.limit - 1} maximum. "
            message = words * path.startswith(ANTHROPIC_PATH) + str(error)
            return cls(400, message, code="context_length_exceeded")
        if isinstance(error, RequestError):
            return cls(400, str(error))
        return cls(500, "The server failed. Its log has the cause.")

    @property
    def openai_body(self) -> dict[str, object]:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    @property
    def anthropic_body(self) -> dict[str, object]:
        usual = "invalid_request_error" if self.status < 500 else "api_error"
        kind = _ANTHROPIC_TYPES.get(self.status, usual)
        details = {"details": {"error_code": self.code}} if self.code == THREAD_NOT_FOUND else {}
        return {"type": "error", "error": {"type": kind, "message": str(self), **details}}

    @property
    def responses_event(self) -> dict[str, object]:
        """It has the `error` too, at which OpenAI's SDKs raise."""
        code = "server_error" if self.status >= 500 else "invalid_prompt"
        own = {"type": "error", "code": code, "message": str(self), "param": self.param}
        return own | self.openai_body

    def body(self, path: str) -> dict[str, object]:
        return self.anthropic_body if path.startswith(ANTHROPIC_PATH) else self.openai_body

    def event(self, path: str) -> dict[str, object]:
        return self.responses_event if path == RESPONSES_PATH else self.body(path)

    def response(self, path: str, headers: Mapping[str, str] | None = None) -> Response:
        return json_response(self.body(path), self.status, headers or _HEADERS.get(self.status))

    async def send(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.response(scope["path"])(scope, receive, send)


async def error_response(request: Request, error: Exception) -> Response:
    """An application's handler for every exception."""
    path = request.scope["path"]
    if not isinstance(error, HTTPException):
        return ApiError.of(error, path).response(path)
    listing = request.app.openapi_url
    message = f"{error.detail}: {listing} lists the routes." if listing else f"{error.detail}."
    return ApiError(error.status_code, message).response(path, error.headers)


def engine_failed(cause: BaseException | None = None) -> ApiError:
    """Any other cause may quote a path or someone's prompt, so it is only logged."""
    if isinstance(cause, RankError):
        return ApiError(503, f"The engine has failed. {cause}")
    return ApiError(503, "The engine has failed, and the server must be restarted.")


def client_gone() -> ApiError:
    return ApiError(499, "The client has gone.")


def queue_full() -> ApiError:
    return ApiError(429, "The queue is full. Try again, or raise --max-queue-length.")


def shut_down() -> ApiError:
    return ApiError(503, "The server shut down before the answer was complete.")


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    # Escaped to ASCII, so that a lone surrogate quoted from a request can still be sent.
    return Response(json.dumps(body, separators=(",", ":")), status, headers, "application/json")
