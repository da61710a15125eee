"""An HTTP client for OpenAI-compatible servers.

Requests go only to the given URL: the client uses no proxy and follows no redirect.
"""

import contextlib
import http.client
import json
import time
from typing import Any
from urllib.parse import urlsplit

from mlx_report.utils.formatting import truncate_middle
from mlx_report.utils.messages import UsageError, describe_error

API_KEY_VARIABLE = "MLX_REPORT_API_KEY"
REQUEST_TIMEOUT = 300.0  # seconds
RETRY_DELAYS = (1.0, 4.0, 15.0)  # seconds before each retry
_MAX_RESPONSE_BYTES = 2**24
_RETRYABLE_STATUSES = (408, 429, 500, 502, 503, 504)


class ServerResponseError(UsageError):
    """The server answered with an error, or with invalid JSON. `status` is the HTTP status."""

    status = 0


class Endpoint:
    """A client for one OpenAI-compatible server.

    Attributes:
        root: The base path of the API, such as "/v1".
        name: The URL without its query, which may hold a key.
        is_managed: We started this server, so its errors are not due to load and are not retried.

    Raises:
        UsageError: The URL cannot be used.
    """

    def __init__(self, url: str, key: str | None = None, *, is_managed: bool = False) -> None:
        try:
            parts = urlsplit(url)
            self._host = parts.hostname or ""
            self._port = parts.port
        except ValueError as error:
            raise UsageError(f"--endpoint is not a valid URL: {error}") from None
        if parts.scheme not in ("http", "https") or not self._host:
            raise UsageError("--endpoint must be a URL, such as http://localhost:8080")
        if parts.username is not None:
            raise UsageError(
                f"--endpoint must not contain a password. Put the API key in {API_KEY_VARIABLE}"
            )
        root = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self.root = root or "/v1"
        self.name = f"{parts.scheme}://{parts.netloc}{self.root}"
        self.is_managed = is_managed
        self._query = f"?{parts.query}" if parts.query else ""
        self._key = key
        self._uses_https = parts.scheme == "https"

    def request_json(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """Send a request, retry temporary failures, and return the parsed JSON response.

        Raises:
            UsageError: The server cannot be reached.
            ServerResponseError: The last response is an error, or is not JSON.
        """
        status, data = self._request_with_retries(path, body)
        if status == 200:
            with contextlib.suppress(ValueError, RecursionError):
                return json.loads(data)
        text = data.decode(errors="replace").replace(self._key or "\0", "***")
        excerpt = truncate_middle(text.strip(), 300)
        hint = f". Put its API key in {API_KEY_VARIABLE}" if status in (401, 403) else ""
        error = ServerResponseError(f"{self.name} returned {status}: {excerpt}{hint}")
        error.status = status
        raise error

    def _request_with_retries(self, path: str, body: dict[str, Any] | None) -> tuple[int, bytes]:
        delays = [] if self.is_managed else list(RETRY_DELAYS)
        while True:
            try:
                status, data = self.request(path, body)
            except (OSError, http.client.HTTPException) as error:
                if not delays or isinstance(error, ConnectionRefusedError):
                    cause = describe_error(error)
                    raise UsageError(f"cannot reach {self.name}: {cause}") from error
            else:
                if not delays or status not in _RETRYABLE_STATUSES:
                    return status, data
            time.sleep(delays.pop(0))

    def request(self, path: str, body: dict[str, Any] | None = None) -> tuple[int, bytes]:
        """Send one request, a POST if it has a body, and return the response's status and bytes.

        Raises:
            OSError, HTTPException: The request failed or timed out.
        """
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        deadline = time.monotonic() + REQUEST_TIMEOUT
        with contextlib.closing(self._create_connection()) as connection:
            payload = None if body is None else json.dumps(body)
            method = "POST" if payload else "GET"
            connection.request(method, path + self._query, payload, headers)
            response = connection.getresponse()
            data = b""
            while len(data) < _MAX_RESPONSE_BYTES and (chunk := response.read1(2**16)):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"no complete response within {REQUEST_TIMEOUT:g} seconds")
                data += chunk
            return response.status, data

    def _create_connection(self) -> http.client.HTTPConnection:
        if self._uses_https:
            return http.client.HTTPSConnection(self._host, self._port, timeout=REQUEST_TIMEOUT)
        return http.client.HTTPConnection(self._host, self._port, timeout=REQUEST_TIMEOUT)
