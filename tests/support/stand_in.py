"""Enough of W&B's and SwanLab's services, on loopback, to start a run and then misbehave."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class StandIn(ThreadingHTTPServer):
    """`mode` is one of works, refuses, rejects and hangs. A GET of /vanish makes it refuse."""

    daemon_threads = True

    def __init__(self, mode):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.mode = mode
        self.bodies = []
        self.released = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.refused_paths = ()  # parts of the paths that get a 403
        self.earlier_summary = None  # set to make W&B's run an existing one
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        if mode == "refuses":
            self.close()

    def close(self):
        self.mode = "refuses"
        self.released.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on a server that never answers."""

    def variables(self, home, key="k" * 40):
        return {
            "HOME": home,
            "NETRC": None,
            "WANDB_MODE": "online",
            "SWANLAB_MODE": "online",
            "WANDB_BASE_URL": self.url,
            "WANDB_API_KEY": key,
            "SWANLAB_API_HOST": self.url,
            "SWANLAB_WEB_HOST": self.url,
            "SWANLAB_API_KEY": key,
        }

    def wandb_rows(self):
        chunks = (
            body["files"] for path, body in self.bodies if "file_stream" in path and "files" in body
        )
        lines = (files.get("wandb-history.jsonl", {}).get("content", []) for files in chunks)
        return [json.loads(line) for content in lines for line in content]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def _answer(self):
        data = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        if self.headers.get("Content-Encoding") == "gzip":
            data = gzip.decompress(data)
        try:
            body = json.loads(data)
        except ValueError:
            body = {}
        server = self.server
        if any(part in self.path for part in server.refused_paths):
            self.send_error(403)
            return
        server.bodies.append((self.path, body))
        if self.path == "/vanish":
            server.close()
        elif server.mode == "hangs":
            server.released.wait(120)
            return
        reply = self._wandb(body) if self.path == "/graphql" else self._swanlab(body)
        rejected = server.mode == "rejects"
        payload = json.dumps({"message": "invalid key"} if rejected else reply).encode()
        self.send_response(401 if rejected else 201 if self.path.endswith("/experiment") else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(payload)))
        self.end_headers()
        self.wfile.write(payload)

    do_GET = do_POST = do_PUT = do_PATCH = _answer

    def _wandb(self, body):
        query = body.get("query", "")
        variables = body.get("variables") or {}
        project = {"id": "p", "name": "demo", "entity": {"id": "e", "name": "team"}}
        bucket = {"id": "r", "name": variables.get("name") or "run", "project": project}
        if "upsertBucket" in query:
            return {"data": {"upsertBucket": {"bucket": bucket, "inserted": True}}}
        if "RunResumeStatus" in query:
            summary = self.server.earlier_summary
            earlier = summary and bucket | {
                "summaryMetrics": json.dumps(summary),
                "historyLineCount": 1,
                "tags": [],
                "historyTail": json.dumps([json.dumps(summary)]),
                "eventsTail": "[]",
                "config": "{}",
                "logLineCount": 0,
                "eventsLineCount": 0,
                "wandbConfig": '{"t": 1}',
            }
            return {"data": {"model": project | {"bucket": earlier}}}
        if "createRunFiles" in query:
            return {"data": {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}}
        viewer = {"id": "u", "entity": "team", "username": "user", "flags": "{}", "email": None}
        return {
            "data": {"viewer": viewer | {"teams": {"edges": []}}, "serverInfo": {"features": []}}
        }

    def _swanlab(self, body):
        return {
            "sid": "s",
            "expiredAt": "2999-01-01T00:00:00.000Z",
            "userInfo": {"username": "user"},
            "group": {"username": "user"},
            "cuid": "c",
            "name": "demo",
            "path": "/user/demo",
            "_count": {"experiments": 0},
            "createdAt": "2026-01-01T00:00:00.000Z",
        }
