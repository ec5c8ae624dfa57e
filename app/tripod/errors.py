"""The service's errors. `api/problems.py` holds the one table that gives each code its HTTP status."""

from typing import Literal

Code = Literal[
    "bad_request",
    "empty_image",
    "unauthorized",
    "forbidden",
    "not_found",
    "model_not_found",
    "device_not_found",
    "method_not_allowed",
    "upload_timeout",
    "too_large",
    "not_an_image",
    "damaged_image",
    "load_failed",
    "queue_full",
    "headers_too_large",
    "inference_failed",
    "no_device",
    "model_unavailable",
    "deadline_exceeded",
]


class UserError(Exception):
    """Something that the operator can fix. The message gives the cause and the next step."""


class CacheFull(UserError):
    """An importer could not write to the cache, which is no fault of the model."""


class RequestError(Exception):
    """One request, or one image of it, cannot be answered."""

    def __init__(self, code: Code, detail: str) -> None:
        super().__init__(code, detail)
        self.code = code
        self.detail = detail

    def __str__(self) -> str:
        return self.detail
