"""The errors whose messages are shown to users, and the HTTP status of each."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class SetupError(Exception):
    """A service cannot start. The message is one line that says what to change."""


class DeviceLost(Exception):
    """This process's GPU has faulted and can run nothing more, through no fault of one request."""


class RequestError(Exception):
    """A request cannot be served. `param` names the field or part at fault."""

    status = 400
    code: str | None = None

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.reason = message
        self.param = param
        self.code = code or self.code


class Unauthorized(RequestError):
    status = 401
    code = "invalid_api_key"


class Forbidden(RequestError):
    status = 403
    code = "forbidden"


class NotFound(RequestError):
    status = 404


class WrongModel(RequestError):
    """The caller speaks another protocol version, or serves other weights."""

    status = 412


class TooLarge(RequestError):
    status = 413
    code = "request_too_large"


class Unprocessable(RequestError):
    """The model fails on this request, and would again. Clients do not retry this status."""

    status = 422
    code = "request_failed"


class Overloaded(RequestError):
    status = 429
    code = "overloaded"


class Unavailable(RequestError):
    status = 503
    code = "unavailable"


class ReplicaLost(Unavailable):
    """An encoder or a decoder has failed, through no fault of the request, which can go to another."""


def error_body(error: RequestError) -> dict[str, Any]:
    """The error in OpenAI's format, which the services also use among themselves."""
    kind = ERROR_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    message = str(error).encode(errors="replace").decode()  # it may quote half a surrogate pair
    return {"error": {"message": message, "type": kind, "param": error.param, "code": error.code}}


@contextmanager
def error_param(param: str) -> Iterator[None]:
    """Name `param` as the field at fault in any 400 or 413 that is raised inside."""
    try:
        yield
    except RequestError as error:
        if error.status not in (400, 413):
            raise
        raise type(error)(error.reason, param, error.code) from None
