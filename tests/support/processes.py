"""Real processes for the tests."""

import atexit
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import weakref
from pathlib import Path

from mlx_report.callbacks.protection.protection import STEP_EVENT

ROOT = Path(__file__).parents[2]
TIME_LIMIT = 300  # The first compiled step on a Linux CPU builds its kernels with g++.
_PRELUDE = (
    "import signal, sys; sys.modules['torch'] = None; "
    "signal.signal(signal.SIGINT, signal.default_int_handler)"
)


def add_to_python_path(folder):
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))


add_to_python_path(ROOT)  # Launched scripts and the fork server import `tests.support`.

# Metal does not survive a fork.
_context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
_context.set_forkserver_preload(["tests.support.preload"])


STARTED = []  # Each test ends those that are left.


def environment(**changes):
    # With WANDB_SERVICE, a child would share this process's W&B service and not start its own.
    """Return the environment for a child process. A value of None removes a variable."""
    merged = os.environ | {"WANDB_SERVICE": None} | changes
    return {name: str(value) for name, value in merged.items() if value is not None}


def run(*command, check=True, timeout=TIME_LIMIT, stdin="", **variables):
    """Run a command and capture its output. With `check`, assert that it succeeds."""
    result = subprocess.run(
        [str(word) for word in command],
        env=environment(**variables),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or not result.returncode, (result.returncode, result.stdout + result.stderr)
    return result


def script(code):
    """Write code to a file in the test's folder, with a prelude that keeps torch out."""
    path = Path(f"script_{time.monotonic_ns()}.py").resolve()
    path.write_text(f"{_PRELUDE}\n{textwrap.dedent(code)}")
    return path


def python(code, *arguments, **options):
    """Run code in a new interpreter, for tests of imports and of what happens at exit."""
    return run(sys.executable, script(code), *arguments, **options)


def wait_for(condition, seconds=TIME_LIMIT):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return value


def _child(program, arguments, folder, output, variables, setup):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` leaves it ignored.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # `nohup` does the same to this one.
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    exec(textwrap.dedent(setup), {})
    sys.argv = [str(program), *arguments]
    if not isinstance(program, Path):
        sys.exit(__import__(program, fromlist=["main"]).main())
    sys.path.insert(0, str(program.parent))
    try:
        runpy.run_path(str(program), run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # multiprocessing would leave without them.


class Job:
    """A module's `main`, or a script's path, in a process of its own.

    On Linux that has mlx-lm imported already, and no torch. `setup` is code to inject a fault.
    """

    def __init__(self, program, arguments=(), setup="", **variables):
        descriptor, name = tempfile.mkstemp(suffix=".out")
        os.close(descriptor)
        self._output = Path(name)
        weakref.finalize(self, self._output.unlink)
        words = [str(word) for word in arguments]
        details = (program, words, Path.cwd(), self._output, environment(**variables), setup)
        self._process = _context.Process(target=_child, args=details)
        self._process.start()
        STARTED.append(self._process)

    @property
    def output(self):
        return self._output.read_text(errors="replace")

    def wait_for(self, text):
        wait_for(lambda: text in self.output or not self._process.is_alive())
        assert text in self.output, self.output

    def signal(self, number):
        os.kill(self._process.pid, number)

    def wait(self, code=0):
        self._process.join(TIME_LIMIT)
        self._process.kill()
        assert code is None or self._process.exitcode == code, self.output
        return self


def forked(code, *arguments, exit_code=0, **options):
    """Run code and return its output. It starts sooner than `python`, but exits differently."""
    return Job(script(code), arguments, **options).wait(exit_code).output


def start_lora(*arguments, **options):
    """Start `mlx_report lora`, and return its job."""
    return Job("mlx_report.cli", ["lora", *arguments], **options)


def lora(*arguments, code=0, **options):
    """Run `mlx_report lora`, and assert its exit code."""
    return start_lora(*arguments, **options).wait(code)


def stock_lora(*arguments):
    """Run plain `mlx_lm.lora`."""
    return Job("mlx_lm.lora", arguments).wait()


def after_step(step, action):
    """Return setup code that runs a statement after a step, to time a signal exactly."""
    return f"""
        import os, signal, sys, time
        def act(event, arguments):
            if event == "{STEP_EVENT}" and arguments == ({step},):
                {action}
        sys.addaudithook(act)
    """


def small_disk(folder, size):
    """Return setup code for a disk on which a folder has room for `size` bytes of weights."""
    return f"""
        import errno, os, pathlib, stat
        stock_fsync = os.fsync
        def fsync(descriptor):
            files = {{f.stat().st_ino: f.stat().st_size for f in pathlib.Path({folder!r}).rglob("*")
                     if f.name.endswith((".safetensors", ".partial")) and f.is_file()}}
            if os.fstat(descriptor).st_ino in files and sum(files.values()) > {size}:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            stock_fsync(descriptor)
        os.fsync = fsync
        vars(__import__("fcntl")).pop("F_FULLFSYNC", None)
    """
