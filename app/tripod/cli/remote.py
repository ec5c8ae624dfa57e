"""A running Tripod, as `tripod classify --server` uses it."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import Request, urlopen

from tripod.errors import RequestError, UserError
from tripod.inference.request import Unreadable, Upload

CONNECTIONS = 32
_IMAGE_ERRORS = ("empty_image", "too_large", "not_an_image", "damaged_image", "inference_failed", "deadline_exceeded")


class Remote:
    """Owns the threads that post to it."""

    def __init__(self, url: str, key: str | None, query: dict[str, Any], seconds: float) -> None:
        self._base = (url if "://" in url else f"http://{url}").rstrip("/")
        if not self._base.startswith(("http://", "https://")):
            raise UserError(f"--server is {url}; give a URL such as http://127.0.0.1:8000")
        self._url = f"{self._base}/v1/classify?{urlencode({k: v for k, v in query.items() if v is not None})}"
        self._headers = {"Content-Type": "application/octet-stream", **({"X-API-Key": key} if key else {})}
        self._seconds = seconds
        self._threads = ThreadPoolExecutor(CONNECTIONS)
        self.heading: dict[str, str] = {}

    async def classify(self, file: Upload) -> dict[str, Any] | RequestError:
        if isinstance(file, Unreadable):
            return file.error
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._post, file.data)

    def _post(self, data: bytes) -> dict[str, Any] | RequestError:
        deadline = time.monotonic() + self._seconds
        while True:
            body = self._exchange(data)
            code, detail = body.get("code"), str(body.get("detail"))
            if "results" in body:
                self.heading = {key: body[key] for key in ("model", "version") if key in body}
                return dict(body["results"][0])
            if code in _IMAGE_ERRORS:
                return RequestError(code, detail)
            if code not in ("queue_full", "no_device") or time.monotonic() > deadline:
                raise UserError(f"{self._base} refused: {detail}")
            time.sleep(1)

    def _exchange(self, data: bytes) -> dict[str, Any]:
        request = Request(self._url, data)
        for name, value in self._headers.items():
            request.add_unredirected_header(name, value)
        try:
            try:
                response = urlopen(request, timeout=2 * self._seconds)
            except HTTPError as error:
                response = error
            with response:
                return dict(json.load(response))
        except (OSError, HTTPException) as error:
            raise UserError(
                f"cannot reach {self._base} ({error}); check the URL, and that tripod serve is running"
            ) from error
        except (ValueError, TypeError) as error:
            raise UserError(f"{self._base} did not answer as Tripod does; check the URL") from error
