"""A run from its start to its true outcome, whatever ends it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Self

from mlx_report.callbacks.protection.signals import StopSignals
from mlx_report.callbacks.reporter import Reporter
from mlx_report.utils.ranks import all_gather
from mlx_report.utils.training_callback import Status, StopTraining, get_exit_status

_ELSEWHERE = "as another rank found"


class RunSession:
    """Owns the stop signals and the ending for a `with` block, and then finishes the reporter.

    A stop by a guard is absorbed. After a signal, the block raises what the signal would have:
    `KeyboardInterrupt`, or `SystemExit`. Divergence and errors pass through.

    Args:
        owns_process: A second Ctrl-C may end the process, as it may in a command.
        after_finish: Called with the outcome, while signals still wait.
    """

    def __init__(
        self,
        reporter: Reporter,
        *,
        owns_process: bool = False,
        after_finish: Callable[[Status], None] | None = None,
    ) -> None:
        self._reporter, self._after_finish = reporter, after_finish
        self.group = reporter.chain_link.settings.job()
        may_exit = owns_process or self.group is not None  # A dead peer leaves no other way out.
        self._signals = StopSignals(
            self._abort if may_exit else None, in_job=self.group is not None
        )
        self._ending: StopTraining | None = None  # Set when all ranks have stopped together.

    def __enter__(self) -> Self:
        self._signals.__enter__()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        status, reason = get_exit_status(error or self._ending)
        try:
            with self._signals.deferred():
                with self._signals.waiting_for_no_peer():
                    self._reporter.finish(status, reason or None)
                    if self._after_finish is not None:
                        self._after_finish(status)
                if self.group and self._ending and error in (None, self._ending):
                    # `mlx.launch` ends the job when one rank exits with an error, so all wait here.
                    all_gather([0], self.group)
        finally:
            self._signals.__exit__()
        if self._signals.received and status not in ("failed", "diverged"):
            raise self._signals.as_exception() from None
        return isinstance(error, StopTraining) and status == "stopped"

    def deferring_signals(self) -> AbstractContextManager[None]:
        """Within this, a signal is only noted, for `vote`."""
        return self._signals.deferred()

    def without_peer_timeout(self) -> AbstractContextManager[None]:
        """For work that involves no other rank, and so may take as long as it needs."""
        return self._signals.waiting_for_no_peer()

    def record_progress(self) -> None:
        """The main thread is not stuck."""
        self._signals.record_progress()

    @property
    def has_deferred_a_signal(self) -> bool:
        """Whether a stop signal came during the steps."""
        return self._signals.was_deferred

    def vote(self, step: int, own: StopTraining | None = None, *, wants_save: bool = False) -> bool:
        """Raise `StopTraining` on every rank if any has a signal or a reason of its own.

        Returns whether any rank wants a checkpoint, since all have to write it together.
        """
        diverged = own is not None and own.status == "diverged"
        signal = self._signals.received
        stopped = own is not None
        if self.group is not None:
            votes = all_gather([diverged, signal, stopped, wants_save], self.group)
            diverged, signal, stopped, wants_save = votes.max(axis=0)
        if diverged:
            raise own if own and own.status == "diverged" else StopTraining(_ELSEWHERE, "diverged")
        if signal:
            self._signals.received = int(signal)
            raise StopTraining(f"by a signal at step {step:,}", "interrupted")
        if stopped:
            raise own or StopTraining(_ELSEWHERE)
        return bool(wants_save)

    def end(self, ending: StopTraining) -> None:
        """All ranks have stopped training together, and only saving is left."""
        self._signals.heeded = bool(self._signals.received)
        self._ending = ending

    def stop_if_signalled(self, step: int) -> None:
        """Before work that follows the training. Raises `StopTraining` on every rank."""
        try:
            self.vote(step)
        except StopTraining as ending:
            self.end(ending)
            raise

    def _abort(self) -> None:
        if (run := self._reporter.chain_link.run) is not None:
            run.abort()
