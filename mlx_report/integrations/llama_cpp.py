"""All that we assume of llama.cpp: its converter, `llama-quantize` and `llama-server`."""

import contextlib
import http.client
import math
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

from mlx_report.integrations.mlx_lm.losses import EncodedRow, TokenStats
from mlx_report.integrations.openai_server import Endpoint
from mlx_report.utils.messages import UsageError
from mlx_report.utils.system.subprocesses import start_process

_CONVERTER, _QUANTIZER, _SERVER = "convert_hf_to_gguf.py", "llama-quantize", "llama-server"
_SECONDS_TO_LOAD = 600
_CERTAINTY = 1000  # a bias that makes a token the one that is sampled


@dataclass(frozen=True)
class LlamaCpp:
    """The user's own. Each method raises UsageError with what the program said."""

    converter: Path
    quantizer: Path
    server: Path

    @classmethod
    def find(cls, folder: str | None) -> Self:
        """In a checkout or an installation, and otherwise on the path."""
        root = Path(folder).expanduser() if folder else None
        places = [root / each for each in (".", "bin", "build/bin")] if root else []
        places += map(Path, os.get_exec_path())
        paths = {
            name: next((each / name for each in places if (each / name).is_file()), None)
            for name in (_CONVERTER, _QUANTIZER, _SERVER)
        }
        if lacking := [name for name, path in paths.items() if path is None]:
            raise UsageError(
                f"--gguf needs llama.cpp's {' and '.join(lacking)}. `brew install llama.cpp` gives "
                "its programs. Its converter is in a clone of github.com/ggml-org/llama.cpp, which "
                "--llama-cpp DIR names, and needs `pip install torch sentencepiece`"
            )
        return cls(*(path.absolute() for path in paths.values() if path))

    def check(self, kind: str | None) -> None:
        """That the converter starts, and that the quantizer knows the type."""
        _run(sys.executable, self.converter, "--help")
        with tempfile.TemporaryFile() as log:
            start_process(
                str(self.quantizer), "--help", stdout=log.fileno(), stderr=log.fileno()
            ).wait()
            if kind is not None and f" {kind} " not in _text_of(log):
                raise UsageError(
                    f"llama-quantize has no type {kind}. Some are Q4_K_M, Q8_0 and F16"
                )

    def convert(self, model: Path, file: Path, name: str) -> None:
        _run(sys.executable, self.converter, model, "--outfile", file, f"--model-name={name}")

    def quantize(self, whole: Path, file: Path, kind: str) -> None:
        _run(self.quantizer, whole, file, kind)

    @contextlib.contextmanager
    def serve(self, file: Path, context: int) -> Iterator[Endpoint]:
        """On loopback, and with a key, so that no other program can use it."""
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        key = secrets.token_hex(16)
        endpoint = Endpoint(f"http://127.0.0.1:{port}", key, is_managed=True)
        flags = (
            f"--host 127.0.0.1 --port {port} --offline --jinja --parallel 1 -c {context}".split()
        )
        with _running(self.server, "-m", file, *flags, LLAMA_API_KEY=key) as (process, log):
            deadline = time.monotonic() + _SECONDS_TO_LOAD
            while not _is_ready(endpoint):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise UsageError(f"llama-server cannot load the file: {_last_words(log)}")
                time.sleep(0.05)
            yield endpoint


def compute_answer_stats(server: Endpoint, row: EncodedRow) -> TokenStats:
    """It gives no losses of a prompt, so it is made to sample each token of the answer in turn."""
    nll, correct = 0.0, 0
    for at in range(row.answer_start, row.answer_end):
        token = row.tokens[at]
        request = {"prompt": row.tokens[:at], "n_predict": 1, "n_probs": 1, "temperature": 0}
        response = server.request_json(
            "/completion", request | {"logit_bias": [[token, _CERTAINTY]]}
        )
        try:
            (sampled,) = response["completion_probabilities"]
            log_probability = sampled["logprob"]
            correct += sampled["top_logprobs"][0]["id"] == token
        except (LookupError, TypeError, ValueError):
            raise UsageError("this llama-server gives no probabilities. Update llama.cpp") from None
        nll -= -math.inf if log_probability is None else log_probability
    return TokenStats(nll, row.answer_end - row.answer_start, correct)


def _is_ready(endpoint: Endpoint) -> bool:
    with contextlib.suppress(OSError, http.client.HTTPException):
        return endpoint.request("/health")[0] == 200
    return False


@contextlib.contextmanager
def _running(
    *command: object, **variables: str
) -> Iterator[tuple["subprocess.Popen[bytes]", IO[bytes]]]:
    """It ends with the block. The user's own settings for a server would change what is tested."""
    usual = {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_ARG_")}
    environment = usual | {"HF_HUB_OFFLINE": "1"} | variables
    with tempfile.TemporaryFile() as log:
        program, *arguments = map(str, command)
        output = log.fileno()
        with start_process(
            program, *arguments, stdout=output, stderr=output, env=environment
        ) as process:
            try:
                yield process, log
            finally:
                process.kill()


def _run(*command: object) -> None:
    with _running(*command) as (process, log):
        if process.wait():
            name = Path(str(command[1] if command[0] == sys.executable else command[0])).name
            said = _last_words(log)
            hint = ". It needs `pip install torch sentencepiece`" if "No module" in said else ""
            raise UsageError(f"llama.cpp's {name} failed: {said}{hint}")


def _text_of(log: IO[bytes]) -> str:
    log.seek(0)
    return log.read().decode(errors="replace")


def _last_words(log: IO[bytes]) -> str:
    lines = _text_of(log).strip().splitlines()
    errors = [line for line in lines if "error" in line.lower()]
    return (errors or lines or ["it said nothing"])[-1].strip()[:400]
