"""The trainer's side of its companion: a process that feeds trackers and sends notices.

They share a connection, whose end tells each that the other has died. The trainer sends an `Order`,
and then requests: None for a flush, or a status for the finish. The companion answers `WORKING`
each second, and `SERVED`. What it prints goes to a file, which outlasts a closed terminal, and is
repeated here.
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

from mlx_report.callbacks.delivery.offsets import sync_command
from mlx_report.runs.liveness import lock_for_companion
from mlx_report.runs.records import RunInfo
from mlx_report.utils.messages import warn
from mlx_report.utils.ranks import JOB_VARIABLES
from mlx_report.utils.training_callback import Status

WORKING, SERVED, TOLD = "working", "served", "told"
LOCK_DESCRIPTOR = 3
HELD_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_LOG = "companion.log"
_MOST_STARTS = 4
_EXIT_SECONDS = 10.0
_PROGRAM = (
    "import json, os, sys; os.nice(5); sys.path[:] = json.loads(sys.argv[1]); "
    "from mlx_report.cli.companion import main; main()"
)


@dataclass(frozen=True)
class Order:
    """What a companion is to do. It holds secrets, so it goes by the connection alone."""

    info: RunInfo
    trackers: list[str]
    notify: list[str]
    argv: list[str]


class Companion:
    """Starts one, and another if that dies. Raises OSError if the first cannot start."""

    def __init__(self, order: Order) -> None:
        self.order, self._log = order, order.info.path / _LOG
        self._echoed = self._log.stat().st_size if self._log.exists() else 0
        self._changed = threading.Condition()
        self._pending: list[Status | None] = []
        self._heard_at = time.monotonic()
        self._is_gone = self._has_finished = False
        self._spawn()
        self._thread = threading.Thread(
            target=self._watch, name="mlx-report companion", daemon=True
        )
        self._thread.start()

    def request(self, status: Status | None) -> None:
        """Ask for a flush or, with a status, for the finish. Then call `wait`."""
        with self._changed:
            self._pending.append(status)
            self._heard_at = time.monotonic()
            with contextlib.suppress(OSError):  # Its successor is asked again.
                self._connection.send(status)

    def wait(self) -> None:
        """As long as it shows signs of life. It gives up on a stuck tracker by itself."""
        limit = max(self.order.info.finish_timeout, _EXIT_SECONDS)
        with self._changed:
            while not self._changed.wait_for(lambda: self._is_gone or not self._pending, 0.1):
                if time.monotonic() > self._heard_at + limit:
                    self._give_up(f"has not answered for {limit:g} s")
                    os.kill(self._pid, signal.SIGKILL)
        if self._has_finished:
            self._thread.join(_EXIT_SECONDS)

    def leave_to_parent(self) -> None:
        """In a forked child, which would otherwise hide the trainer's death."""
        self._connection.close()

    def _spawn(self) -> None:
        """Without a fork, which Metal does not survive."""
        self._connection, theirs = Pipe()
        dropped = ("WANDB_SERVICE", *JOB_VARIABLES)
        with theirs, contextlib.ExitStack() as stack:
            stack.callback(os.close, lock := lock_for_companion(self.order.info.path))
            stack.callback(os.close, lock := fcntl.fcntl(lock, fcntl.F_DUPFD_CLOEXEC, 10))
            self._pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-P", "-u", "-c", _PROGRAM, json.dumps(list(map(str, sys.path)))],
                {name: value for name, value in os.environ.items() if name not in dropped},
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0),
                    (
                        os.POSIX_SPAWN_OPEN,
                        1,
                        self._log,
                        os.O_WRONLY | os.O_CREAT | os.O_APPEND,
                        0o666,
                    ),
                    (os.POSIX_SPAWN_DUP2, 1, 2),
                    (os.POSIX_SPAWN_DUP2, lock, LOCK_DESCRIPTOR),
                ],
                setpgroup=0,  # out of reach of the terminal's Ctrl-C and hang-up
                setsigmask=HELD_SIGNALS,
            )
        # At once, since the trainer may die in the next instant.
        with contextlib.suppress(OSError):
            for message in (self.order, *self._pending):
                self._connection.send(message)

    def _watch(self) -> None:
        for start in range(1, _MOST_STARTS + 1):
            with contextlib.suppress(EOFError, OSError):
                self._listen(self._connection)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._pid, 0)
            self._echo()
            with self._changed:
                self._connection.close()
                if self._has_finished or self._is_gone:
                    return
                try:
                    if start < _MOST_STARTS:
                        warn("the companion process died, and is started again")
                        self._spawn()
                except OSError:
                    break
        with self._changed:
            self._give_up("keeps dying")

    def _listen(self, connection: Connection) -> None:
        while True:
            answer = connection.recv() if connection.poll(1) else None
            self._echo()
            with self._changed:
                self._heard_at = time.monotonic() if answer else self._heard_at
                if answer == TOLD:  # A successor must not tell of the end again.
                    self.order = replace(self.order, notify=[])
                if answer == SERVED:
                    self._has_finished = self._pending.pop(0) is not None
                    self._changed.notify_all()

    def _echo(self) -> None:
        with contextlib.suppress(OSError, ValueError), self._log.open("rb") as file:
            file.seek(self._echoed)
            lines = file.read().splitlines(keepends=True)
            for line in (line for line in lines if line.endswith((b"\n", b"\r"))):
                self._echoed += len(line)
                text = line.decode(errors="replace").rstrip()
                if text.startswith("mlx-report: "):
                    warn(text.removeprefix("mlx-report: "))
                elif text:
                    print(text, file=sys.stderr, flush=True)

    def _give_up(self, problem: str) -> None:
        self._is_gone, order = True, self.order
        command = sync_command(order.info.path, order.trackers)
        advice = f"; to send them later: {command}" if order.trackers else ""
        if order.notify:
            problem += ", so no more notices will come"
        warn(f"the companion process {problem}. The journal has every report{advice}")
        self._changed.notify_all()
