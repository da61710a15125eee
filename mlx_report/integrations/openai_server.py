"""A server with OpenAI's interface. Requests go to its URL alone: by no proxy, and no redirect."""

import contextlib
import http.client
import json
import time
from typing import Any
from urllib.parse import urlsplit

from mlx_report.utils.formatting import truncate_middle
from mlx_report.utils.messages import UsageError, describe_error

API_KEY_VARIABLE = "MLX_REPORT_API_KEY"
REQUEST_TIMEOUT, RETRY_DELAYS = (
    300.0,
    (1.0, 4.0, 15.0),
)  # seconds: for one request, and before each new try
_MOST_BYTES = 2**24
_MAY_PASS = (408, 429, 500, 502, 503, 504)


class ServerResponseError(UsageError):
    """The server has answered, and not with what was asked for."""

    status = 0


class Endpoint:
    """Raises UsageError for a URL that cannot be used.

    Attributes:
        name: The URL, without any query, which may hold a key.
        is_managed: We have started it, so no error of its is a matter of load.
    """

    def __init__(self, url: str, key: str | None = None, *, is_managed: bool = False) -> None:
        try:
            parts = urlsplit(url)
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError as error:
            raise UsageError(f"--endpoint is no URL: {error}") from None
        if parts.scheme not in ("http", "https") or not self._host:
            raise UsageError("--endpoint takes a URL such as http://localhost:8080")
        if parts.username is not None:
            raise UsageError(f"--endpoint takes no password. Put a key in {API_KEY_VARIABLE}")
        root = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self.root, self._query = root or "/v1", f"?{parts.query}" if parts.query else ""
        self.name, self._key = f"{parts.scheme}://{parts.netloc}{self.root}", key
        self.is_managed = is_managed
        self._is_secure = parts.scheme == "https"

    def request_json(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """Raises UsageError once the tries are used up."""
        for pause in [None] if self.is_managed else [*RETRY_DELAYS, None]:
            try:
                status, data = self.request(path, body)
            except (OSError, http.client.HTTPException) as error:
                if pause is None or isinstance(error, ConnectionRefusedError):
                    raise UsageError(
                        f"cannot reach {self.name}: {describe_error(error)}"
                    ) from error
            else:
                if pause is None or status not in _MAY_PASS:
                    break
            time.sleep(pause)
        if status == 200:
            with contextlib.suppress(ValueError, RecursionError):
                return json.loads(data)
        said = data.decode(errors="replace").replace(self._key or "\0", "***")
        hint = f". Put its key in {API_KEY_VARIABLE}" if status in (401, 403) else ""
        refused = ServerResponseError(
            f"{self.name} answered {status}: {truncate_middle(said.strip(), 300)}{hint}"
        )
        refused.status = status
        raise refused

    def request(self, path: str, body: dict[str, Any] | None = None) -> tuple[int, bytes]:
        """One try. Raises OSError or HTTPException."""
        kind = http.client.HTTPSConnection if self._is_secure else http.client.HTTPConnection
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        deadline, data = time.monotonic() + REQUEST_TIMEOUT, b""
        with contextlib.closing(
            kind(self._host, self._port, timeout=REQUEST_TIMEOUT)
        ) as connection:
            sent = None if body is None else json.dumps(body)
            connection.request("POST" if sent else "GET", path + self._query, sent, headers)
            response = connection.getresponse()
            while len(data) < _MOST_BYTES and (more := response.read1(2**16)):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"no whole answer in {REQUEST_TIMEOUT:g} seconds")
                data += more
            return response.status, data
