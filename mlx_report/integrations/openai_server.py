"""An HTTP client for OpenAI-compatible servers.

Requests go only to the given URL: the client uses no proxy and follows no redirect.
"""

import contextlib
import email.utils
import http.client
import json
import time
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from mlx_report.utils.formatting import human_readable_time, truncate_middle
from mlx_report.utils.messages import UsageError, describe_error, warn

API_KEY_VARIABLE = "MLX_REPORT_API_KEY"
REQUEST_TIMEOUT = 300.0  # seconds
RETRY_DELAYS = (1.0, 4.0, 15.0)  # seconds before each retry
_MAX_RESPONSE_BYTES = 2**24
_RETRYABLE_STATUSES = (408, 429, 500, 502, 503, 504)


class ServerResponseError(UsageError):
    """The server answered with an error, or with invalid JSON. `status` is the HTTP status."""

    status = 0


class Response(NamedTuple):
    """A server's response. `retry_after` is how many seconds it asks a client to wait."""

    status: int
    data: bytes
    retry_after: float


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
        status, data, retry_after = self._request_with_retries(path, body)
        if status == 200:
            with contextlib.suppress(ValueError, RecursionError):
                return json.loads(data)
        text = data.decode(errors="replace").replace(self._key or "\0", "***")
        excerpt = truncate_middle(text.strip(), 300)
        hint = f". Put its API key in {API_KEY_VARIABLE}" if status in (401, 403) else ""
        if retry_after > REQUEST_TIMEOUT:
            hint = f". It asks to try again in {human_readable_time(retry_after)}"
        error = ServerResponseError(f"{self.name} returned {status}: {excerpt}{hint}")
        error.status = status
        raise error

    def _request_with_retries(self, path: str, body: dict[str, Any] | None) -> Response:
        delays = [] if self.is_managed else list(RETRY_DELAYS)
        while True:
            try:
                response = self.request(path, body)
            except (OSError, http.client.HTTPException) as error:
                if not delays or isinstance(error, ConnectionRefusedError):
                    cause = describe_error(error)
                    raise UsageError(f"cannot reach {self.name}: {cause}") from error
                time.sleep(delays.pop(0))
                continue
            is_temporary = response.status in _RETRYABLE_STATUSES
            if not delays or not is_temporary or response.retry_after > REQUEST_TIMEOUT:
                return response
            if response.retry_after > delays[0]:
                warn(
                    f"{self.name} asks to try again in {human_readable_time(response.retry_after)}"
                )
            time.sleep(max(delays.pop(0), response.retry_after))

    def request(self, path: str, body: dict[str, Any] | None = None) -> Response:
        """Send one request, which is a POST if it has a body.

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
            retry_after = _parse_retry_after(response.getheader("Retry-After", ""))
            return Response(response.status, data, retry_after)

    def _create_connection(self) -> http.client.HTTPConnection:
        if self._uses_https:
            return http.client.HTTPSConnection(self._host, self._port, timeout=REQUEST_TIMEOUT)
        return http.client.HTTPConnection(self._host, self._port, timeout=REQUEST_TIMEOUT)


def _parse_retry_after(header: str) -> float:
    """Return the seconds that a `Retry-After` header gives, as a number or a date, or else 0."""
    if header.strip().isdecimal():
        return float(header.strip()[:12])
    try:
        return email.utils.parsedate_to_datetime(header).timestamp() - time.time()
    except (OverflowError, ValueError):
        return 0.0
