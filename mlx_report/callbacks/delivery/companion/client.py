"""Starting the companion process, and talking to it from the training process.

The two share a connection, and each learns of the other's death when it closes. The trainer sends a
`CompanionTask`, and then requests: None for a flush, or a status for the finish. The companion
answers `WORKING` each second, and then `SERVED`. It sends `NOTIFIED` once it has announced the end
of the run.

The companion's output goes to a log file, which outlasts a closed terminal, and is repeated here.
"""

import contextlib
import fcntl
import json
import os
import signal
import sys
import threading
import time
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, Pipe

from mlx_report.callbacks.delivery.offsets import format_sync_advice
from mlx_report.runs.liveness import lock_for_companion
from mlx_report.runs.records import RunInfo
from mlx_report.utils.messages import warn
from mlx_report.utils.ranks import JOB_VARIABLES
from mlx_report.utils.training_callback import Status

WORKING = "working"
SERVED = "served"
NOTIFIED = "notified"
# The descriptor at which the companion inherits the lock that shows that it is alive.
LOCK_DESCRIPTOR = 3
# The companion starts with these blocked, until it has installed its handlers.
BLOCKED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_LOG_FILE = "companion.log"
_MAX_STARTS = 4
_EXIT_SECONDS = 10.0
_PROGRAM = (
    "import json, os, sys; os.nice(5); sys.path[:] = json.loads(sys.argv[1]); "
    "from mlx_report.cli.companion import main; main()"
)


@dataclass(frozen=True)
class CompanionTask:
    """What a companion has to do. It holds secrets, so it is only sent over the connection.

    Attributes:
        info: The run.
        trackers: The names of the trackers to feed.
        notify: The notification targets.
        argv: The trainer's command line, for the SDKs to record.
    """

    info: RunInfo
    trackers: list[str]
    notify: list[str]
    argv: list[str]


class Companion:
    """Starts a companion process at low priority, and restarts it up to three times if it dies.

    Raises:
        OSError: The first process cannot start.
    """

    def __init__(self, task: CompanionTask) -> None:
        self._task = task
        self._log_path = task.info.path / _LOG_FILE
        self._echoed_bytes = self._log_path.stat().st_size if self._log_path.exists() else 0
        self._state_changed = threading.Condition()
        self._pending_requests: list[Status | None] = []
        self._last_heard_at = time.monotonic()
        self._has_given_up = False
        self._has_finished = False
        self._spawn()
        self._thread = threading.Thread(
            target=self._supervise, name="mlx-report companion", daemon=True
        )
        self._thread.start()

    def request(self, status: Status | None) -> None:
        """Ask the companion to flush or, given a status, to finish. Then call `wait`."""
        with self._state_changed:
            self._pending_requests.append(status)
            self._last_heard_at = time.monotonic()
            with contextlib.suppress(OSError):  # If it has died, its replacement gets the request.
                self._connection.send(status)

    def wait(self) -> None:
        """Wait until all requests are served, and kill the companion if it stops answering.

        A stuck tracker needs no time limit here, since the companion gives up on it by itself.
        """
        limit = max(self._task.info.finish_timeout, _EXIT_SECONDS)
        with self._state_changed:
            while not self._state_changed.wait_for(self._is_idle, 0.1):
                if time.monotonic() > self._last_heard_at + limit:
                    self._give_up(f"has not responded for {limit:g} s")
                    os.kill(self._pid, signal.SIGKILL)
        if self._has_finished:
            self._thread.join(_EXIT_SECONDS)

    def _is_idle(self) -> bool:
        return self._has_given_up or not self._pending_requests

    def detach_after_fork(self) -> None:
        """Close a forked child's copy of the connection, which would hide the trainer's death."""
        self._connection.close()

    def _spawn(self) -> None:
        """Start the process, and send it the task and any pending requests.

        This uses `posix_spawn`, since Metal does not survive a fork.
        """
        self._connection, child_connection = Pipe()
        excluded_variables = ("WANDB_SERVICE", *JOB_VARIABLES)
        environment = {
            name: value for name, value in os.environ.items() if name not in excluded_variables
        }
        import_path = json.dumps([str(entry) for entry in sys.path])
        log_flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        with child_connection, contextlib.ExitStack() as stack:
            original_lock = lock_for_companion(self._task.info.path)
            stack.callback(os.close, original_lock)
            # A high number keeps it clear of the descriptors that are set up below.
            lock = fcntl.fcntl(original_lock, fcntl.F_DUPFD_CLOEXEC, 10)
            stack.callback(os.close, lock)
            self._pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-P", "-u", "-c", _PROGRAM, import_path],
                environment,
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, child_connection.fileno(), 0),
                    (os.POSIX_SPAWN_OPEN, 1, self._log_path, log_flags, 0o666),
                    (os.POSIX_SPAWN_DUP2, 1, 2),
                    (os.POSIX_SPAWN_DUP2, lock, LOCK_DESCRIPTOR),
                ],
                setpgroup=0,  # out of reach of the terminal's Ctrl-C and hang-up
                setsigmask=BLOCKED_SIGNALS,
            )
        # Send at once, since the trainer may die in the next instant.
        with contextlib.suppress(OSError):
            for message in (self._task, *self._pending_requests):
                self._connection.send(message)

    def _supervise(self) -> None:
        """Listen to the companion until it exits, and restart it a few times if it dies early."""
        for attempt in range(1, _MAX_STARTS + 1):
            with contextlib.suppress(EOFError, OSError):
                self._receive_answers(self._connection)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._pid, 0)
            self._echo_log()
            with self._state_changed:
                self._connection.close()
                if self._has_finished or self._has_given_up:
                    return
                try:
                    if attempt < _MAX_STARTS:
                        warn("the companion process that feeds the trackers died; restarting it")
                        self._spawn()
                except OSError:
                    break
        with self._state_changed:
            self._give_up("keeps crashing")

    def _receive_answers(self, connection: Connection) -> None:
        """Handle the companion's answers until the connection closes, which raises an error."""
        while True:
            answer = connection.recv() if connection.poll(1) else None
            self._echo_log()
            with self._state_changed:
                if answer:
                    self._last_heard_at = time.monotonic()
                if answer == NOTIFIED:  # A replacement must not announce the end again.
                    self._task = replace(self._task, notify=[])
                if answer == SERVED:
                    status = self._pending_requests.pop(0)
                    self._has_finished = status is not None
                    self._state_changed.notify_all()

    def _echo_log(self) -> None:
        """Print the complete lines that the companion has added to its log file."""
        with contextlib.suppress(OSError, ValueError), self._log_path.open("rb") as file:
            file.seek(self._echoed_bytes)
            for line in file.read().splitlines(keepends=True):
                if not line.endswith((b"\n", b"\r")):
                    continue
                self._echoed_bytes += len(line)
                text = line.decode(errors="replace").rstrip()
                if text.startswith("mlx-report: "):
                    warn(text.removeprefix("mlx-report: "))
                elif text:
                    print(text, file=sys.stderr, flush=True)

    def _give_up(self, problem: str) -> None:
        """Stop waiting for the companion, and warn. The caller must hold `_state_changed`."""
        self._has_given_up = True
        task = self._task
        advice = format_sync_advice(task.info.path, task.trackers)
        if task.notify:
            problem += ", so no more notifications will be sent"
        warn(f"the companion process {problem}. {advice}")
        self._state_changed.notify_all()
