"""Run llama.cpp's GGUF converter, `llama-quantize` and `llama-server`."""

import contextlib
import http.client
import math
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

from mlx_report.integrations.mlx_lm.losses import EncodedRow, TokenStats
from mlx_report.integrations.openai_server import Endpoint, ServerResponseError
from mlx_report.utils.messages import UsageError
from mlx_report.utils.system.subprocesses import end_with_this_process, start_process

_CONVERTER = "convert_hf_to_gguf.py"
_QUANTIZER = "llama-quantize"
_SERVER = "llama-server"
_LOAD_TIMEOUT = 600  # seconds
_FORCING_BIAS = 1000  # a logit bias so large that its token is always sampled
_TOP_TOKEN_COUNTS = (100, 50_000)  # The larger is as many as fit in a response.
# What llama-server says if its model writes invalid UTF-8 or a malformed tool call.
_UNPARSABLE_OUTPUT = re.compile(r"Failed to parse input|produced output that does not match")


@dataclass(frozen=True)
class LlamaCpp:
    """The user's installation of llama.cpp.

    When a program fails, the methods raise UsageError with that program's own message.
    """

    converter: Path
    quantizer: Path
    server: Path

    @classmethod
    def find(cls, folder: str | None) -> Self:
        """Find the programs in `folder` (a checkout or an installation), or else on the PATH."""
        directories = []
        if folder:
            root = Path(folder).expanduser()
            directories = [root / subfolder for subfolder in (".", "bin", "build/bin")]
        directories += map(Path, os.get_exec_path())
        paths = {}
        missing = []
        for name in (_CONVERTER, _QUANTIZER, _SERVER):
            for directory in directories:
                if (directory / name).is_file():
                    paths[name] = (directory / name).absolute()
                    break
            else:
                missing.append(name)
        if missing:
            raise UsageError(
                f"--gguf needs llama.cpp's {' and '.join(missing)}. Install the programs with "
                "`brew install llama.cpp`. For the converter, clone "
                "github.com/ggml-org/llama.cpp, pass it with --llama-cpp DIR, and run `pip "
                "install torch sentencepiece`"
            )
        return cls(converter=paths[_CONVERTER], quantizer=paths[_QUANTIZER], server=paths[_SERVER])

    def check(self, quantization: str | None) -> None:
        """Check that the converter starts, and that the quantizer knows the quantization type."""
        _run_program(sys.executable, self.converter, "--help")
        with tempfile.TemporaryFile() as log:
            output = log.fileno()
            start_process(str(self.quantizer), "--help", stdout=output, stderr=output).wait()
            if quantization is not None and f" {quantization} " not in _read_log(log):
                raise UsageError(
                    f"llama-quantize has no type {quantization}. Examples: Q4_K_M, Q8_0, F16"
                )

    def convert(self, model: Path, file: Path, name: str, *flags: str) -> None:
        """Convert a model's folder to a GGUF file, which stores `name` as the model's name."""
        command = [sys.executable, self.converter, model, "--outfile", file, f"--model-name={name}"]
        _run_program(*command, *flags)

    def quantize(self, source: Path, target: Path, quantization: str) -> None:
        """Write a quantized copy of a GGUF file, with a type such as Q4_K_M."""
        _run_program(self.quantizer, source, target, quantization)

    @contextlib.contextmanager
    def serve(self, file: Path, context_size: int) -> Iterator[Endpoint]:
        """Run `llama-server` on a GGUF file for a `with` block, and yield a client for it.

        The server listens on loopback and needs a random key, so no other program can use it.
        """
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        key = secrets.token_hex(16)
        endpoint = Endpoint(f"http://127.0.0.1:{port}", key, is_managed=True)
        flags = f"--host 127.0.0.1 --port {port} --offline --jinja --parallel 1 -c {context_size}"
        command = [self.server, "-m", file, *flags.split()]
        with _start_program(*command, LLAMA_API_KEY=key) as (process, log):
            deadline = time.monotonic() + _LOAD_TIMEOUT
            while not _is_ready(endpoint):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise UsageError(
                        f"llama-server cannot load the file: {_read_errors(log)[0]}. It may be "
                        f"older than {_CONVERTER}; use both from the same version of llama.cpp"
                    )
                time.sleep(0.05)
            yield endpoint


def compute_answer_stats(server: Endpoint, row: EncodedRow) -> TokenStats:
    """Compute the loss and token accuracy of a row's answer with a running `llama-server`.

    The server returns no losses for a prompt, so it is forced to sample each answer token in turn.
    """
    nll = 0.0
    correct = 0
    for position in range(row.answer_start, row.answer_end):
        prompt = row.tokens[:position]
        token = row.tokens[position]
        step = _force_token(server, prompt, token, top_count=1)
        if step is None:
            step = _find_among_top_tokens(server, prompt, token)
        correct += step["top_logprobs"][0]["id"] == token
        nll += math.inf if step["logprob"] is None else -step["logprob"]
    return TokenStats(nll=nll, tokens=row.answer_end - row.answer_start, correct=correct)


def _force_token(
    server: Endpoint, prompt: list[int], token: int | str, *, top_count: int
) -> dict[str, Any] | None:
    """Return a token's `logprob` and the `top_logprobs`, or None if it is part of a character."""
    request = {
        "prompt": prompt,
        "n_predict": 1,
        "n_probs": top_count,
        "temperature": 0,
        "logit_bias": [[token, _FORCING_BIAS]],
    }
    try:
        steps = server.request_json("/completion", request).get("completion_probabilities")
    except ServerResponseError as error:
        if is_unparsable_output(error):
            return None
        raise
    return steps[0] if steps and "logprob" in steps[0] else None


def _find_among_top_tokens(server: Endpoint, prompt: list[int], token: int) -> dict[str, Any]:
    """Get the probability of part of a character, from the alternatives to a whole one.

    A token that is not among the most that can be listed counts as the last of them.
    """
    for top_count in _TOP_TOKEN_COUNTS:
        step = _force_token(server, prompt, "a", top_count=top_count)
        if step is None:
            raise UsageError(
                "this llama-server does not return token probabilities. Update llama.cpp"
            )
        top_tokens = step["top_logprobs"]
        entry = next((entry for entry in top_tokens if entry["id"] == token), top_tokens[-1])
        if entry["id"] == token:
            break
    return {"logprob": entry["logprob"], "top_logprobs": top_tokens}


def is_unparsable_output(error: ServerResponseError) -> bool:
    """Return whether llama-server failed only because of what its model wrote."""
    return error.status == 500 and bool(_UNPARSABLE_OUTPUT.search(str(error)))


def _is_ready(endpoint: Endpoint) -> bool:
    try:
        return endpoint.request("/health").status == 200
    except (OSError, http.client.HTTPException):
        return False


@contextlib.contextmanager
def _start_program(
    *command: object, **variables: str
) -> Iterator[tuple["subprocess.Popen[bytes]", IO[bytes]]]:
    """Start a program, yield its process and its output file, and kill it on exit."""
    # The user's own settings for llama-server would change what is tested.
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")
    }
    env = inherited | {"HF_HUB_OFFLINE": "1"} | variables
    with tempfile.TemporaryFile() as log:
        program, *arguments = map(str, command)
        output = log.fileno()
        with start_process(program, *arguments, stdout=output, stderr=output, env=env) as process:
            try:
                with end_with_this_process(process):
                    yield process, log
            finally:
                process.kill()


def _run_program(*command: object) -> None:
    """Run a program to its end, and raise UsageError with its last error if it fails."""
    with _start_program(*command) as (process, log):
        if process.wait() == 0:
            return
        program = command[1] if command[0] == sys.executable else command[0]
        message = _read_errors(log)[-1]  # A traceback ends with its cause.
        hint = ". It needs `pip install torch sentencepiece`" if "No module" in message else ""
        raise UsageError(f"llama.cpp's {Path(str(program)).name} failed: {message}{hint}")


def _read_log(log: IO[bytes]) -> str:
    log.seek(0)
    return log.read().decode(errors="replace")


def _read_errors(log: IO[bytes]) -> list[str]:
    """Return the log's lines that mention an error, or else its last line."""
    lines = [line.strip()[:400] for line in _read_log(log).strip().splitlines()]
    errors = [line for line in lines if re.search("error|assert", line, re.IGNORECASE)]
    return errors or lines[-1:] or ["no error message"]
