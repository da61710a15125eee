"""`eval --endpoint`: mlx-lm's real server, and a stand-in for what can go wrong with one."""

import contextlib
import json
import re
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from mlx_report import UsageError
from mlx_report.cli import main
from mlx_report.evaluation.endpoint import EndpointModel
from mlx_report.integrations import openai_server as endpoint
from tests.support.processes import Job
from tests.support.runtimes import free_port
from tests.support.tiny import SOUNDS, chat, write_rows

pytestmark = pytest.mark.usefixtures("_in_a_learned_project")


@pytest.fixture
def ask(capsys, monkeypatch):
    """Return a function that gives the exit code, and the `served` JSON or else the error."""
    monkeypatch.setattr(endpoint, "RETRY_DELAYS", (0, 0))

    def call(url, *flags):
        capsys.readouterr()
        code = main(["eval", "adapters", "--endpoint", url, "--json", *flags])
        out, error = capsys.readouterr()
        return code, json.loads(out)["served"] if out else error

    return call


@pytest.mark.slow
def test_a_client_that_names_the_model_gets_the_untuned_base_from_mlx_lms_server(ask):
    port = free_port()
    flags = ["--model", "model", "--adapter-path", "adapters/best", "--port", port]
    Job("mlx_lm.server", list(map(str, flags))).wait_for("Starting httpd")
    code, served = ask(f"http://127.0.0.1:{port}")
    assert (code, served["same_answers"], served["other_template"]) == (0, 26, None)
    code, served = ask(f"http://127.0.0.1:{port}/v1/chat/completions", "--served-model", "model")
    assert (code, served["arrived"]) == (1, False)


@contextlib.contextmanager
def stand_in(fault=lambda number: None, finish_reason="stop", on_request=lambda body: None):
    """Serve every right answer. `fault` may give a request's status, headers and body instead."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(self.headers["Authorization"])
            on_request(body)
            sound = SOUNDS[re.search(r"(\w+)\?", body["messages"][-1]["content"])[1]]
            message = {"content": f"It says {sound}."}
            right = {"choices": [{"message": message, "finish_reason": finish_reason}]}
            status, headers, answer = fault(len(requests)) or (200, {}, right)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def do_GET(self):
            self.send_error(404)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def test_rows_go_by_no_redirect_and_no_proxy(ask, monkeypatch):
    with (
        stand_in() as (other, strays),
        stand_in(lambda _: (307, {"Location": other}, {})) as (url, _),
    ):
        monkeypatch.setenv("http_proxy", other)
        code, error = ask(url)
    assert (code, strays) == (2, [])
    assert "returned 307" in error


def test_a_key_is_sent_and_never_stored_or_shown(ask, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("OPENAI_API_KEY", "for-another-service")
    with stand_in(lambda n: (401, {}, "bad key k3y-1") if n > 30 else None) as (url, requests):
        assert ask(url)[0] == 0
        assert set(requests) == {None}
        monkeypatch.setenv("MLX_REPORT_API_KEY", "k3y-1")
        code, error = ask(f"{url}?key=k3y-2")
    assert (code, requests[-1]) == (2, "Bearer k3y-1")
    assert "k3y" not in error
    assert not [p for p in Path().rglob("*") if p.is_file() and b"k3y-" in p.read_bytes()]


def test_tries_are_bounded_and_what_is_in_is_kept(ask):
    with stand_in(lambda n: (503, {}, {}) if n == 3 or 11 < n < 15 else None) as (url, requests):
        assert (ask(url)[0], len(requests)) == (2, 11 + 3)
        assert ask(url)[1]["score"] == 1
        assert len(requests) == 14 + 2 + 16
        assert ask(url)[0] == 0
        assert len(requests) == 32 + 26


def test_kept_answers_are_dropped_if_the_server_has_changed(ask):
    wrong = {"choices": [{"message": {"content": "No idea."}}]}
    with stand_in(lambda n: None if n < 26 else (400, {}, {}) if n == 26 else (200, {}, wrong)) as (
        url,
        _,
    ):
        assert ask(url)[0] == 2
        code, served = ask(url)
    assert (code, served["score"]) == (1, 0)


def test_a_stranger_has_not_arrived_where_the_adapter_has_no_gain(ask):
    write_rows("other", test=[chat(f"{n} cat?", f"Item {n}") for n in range(8)])
    stranger = {"choices": [{"message": {"content": "It is not for me to say."}}]}
    with stand_in(lambda _: (200, {}, stranger)) as (url, _):
        code, served = ask(url, "--data", "other")
    assert (code, served["gain_kept"], served["arrived"]) == (1, None, False)


def test_a_server_whose_answers_never_stop_has_not_arrived(ask):
    with stand_in(finish_reason="length") as (url, _):
        code, served = ask(url)
    assert served["score"] == 1
    assert (code, served["arrived"]) == (1, False)


def test_an_answer_that_ends_in_half_a_character_is_scored(ask):
    half = {"choices": [{"message": {"content": "It says \ud83d"}}]}
    with stand_in(lambda _: (200, {}, half)) as (url, _):
        code, served = ask(url)
    assert (code, served["score"]) == (1, 0)


def test_a_server_that_hangs_is_given_up(ask, monkeypatch):
    monkeypatch.setattr(endpoint, "REQUEST_TIMEOUT", 0.2)
    with stand_in(lambda _: time.sleep(2)) as (url, requests):
        code, error = ask(url)
    assert (code, len(requests)) == (2, 3)
    assert "timed out" in error


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("localhost:8080", "must be a URL"),
        ("http://me:secret@127.0.0.1", "must not contain a password"),
        ("CLOSED", "cannot reach"),
    ],
)
def test_a_url_that_cannot_be_used(url, cause, ask):
    code, error = ask(url.replace("CLOSED", f"http://127.0.0.1:{free_port()}"))
    assert code == 2
    assert cause in error
    assert "secret" not in error


@pytest.mark.parametrize("is_date", [False, True])
def test_retry_after_is_honoured_up_to_the_timeout(is_date, monkeypatch, caplog):
    def ask_to_wait(seconds):
        value = formatdate(time.time() + seconds, usegmt=True) if is_date else str(seconds)
        return lambda number: (429, {"Retry-After": value}, {}) if number == 1 else None

    sleeps = []
    monkeypatch.setattr(endpoint, "time", SimpleNamespace(**vars(time) | {"sleep": sleeps.append}))
    request = {"messages": [{"content": "cat?"}]}
    with stand_in(ask_to_wait(200)) as (url, _):
        assert endpoint.Endpoint(url).request_json("/", request)["choices"]
    with stand_in(ask_to_wait(4000)) as (url, _), pytest.raises(UsageError, match="try again in"):
        endpoint.Endpoint(url).request_json("/", request)
    assert sleeps == [pytest.approx(200, abs=60)]
    assert len(caplog.records) == 1  # A long wait is explained.


@pytest.mark.parametrize("is_refused", [False, True])
def test_thinking_is_turned_off_for_ollama_and_for_servers_that_refuse_that(is_refused, ask):
    bodies = []

    def refuse(_):
        return (400, {}, {}) if is_refused and "reasoning_effort" in bodies[-1] else None

    with stand_in(refuse, on_request=bodies.append) as (url, _):
        code, _ = ask(url, "--chat-template-config", '{"enable_thinking": false}')
    assert code == 0
    efforts = [body.get("reasoning_effort") for body in bodies]
    assert efforts == (["none", *[None] * 26] if is_refused else ["none"] * 26)


def test_only_a_failure_to_parse_the_output_counts_as_an_empty_answer():
    request = {"messages": [{"content": "cat?"}]}

    def send(message):
        with stand_in(lambda _: (500, {}, {"error": {"message": message}})) as (url, _):
            return EndpointModel(endpoint.Endpoint(url, is_managed=True))._send(request)

    assert send("Failed to parse input at pos 3")["text"] == ""
    with pytest.raises(UsageError, match="Compute error"):
        send("Compute error.")
