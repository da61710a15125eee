"""`RunSession`: handling stop signals during a run, and recording how the run ended."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Self

from mlx_report.callbacks.protection.signals import StopSignals
from mlx_report.callbacks.reporter import Reporter
from mlx_report.utils.ranks import all_gather
from mlx_report.utils.training_callback import Status, StopTraining, get_exit_status

_STOPPED_BY_ANOTHER_RANK = "as detected by another rank"


class RunSession:
    """A context manager that handles stop signals, and finishes the reporter when it exits.

    A guard's early stop is suppressed. After a signal, the block raises what the signal would have:
    `KeyboardInterrupt` or `SystemExit`. Divergence and errors propagate.

    Args:
        reporter: The reporter to finish.
        owns_process: A second Ctrl-C may end the process, as is right for a command.
        after_finish: Called with the run's status, while signals are still deferred.

    Attributes:
        group: The ranks that share the run, or None for a single process.
    """

    def __init__(
        self,
        reporter: Reporter,
        *,
        owns_process: bool = False,
        after_finish: Callable[[Status], None] | None = None,
    ) -> None:
        self._reporter = reporter
        self._after_finish = after_finish
        self.group = reporter.chain_link.settings.find_distributed_group()
        is_distributed = self.group is not None
        may_exit = owns_process or is_distributed  # A dead peer leaves no other way out.
        self._signals = StopSignals(
            self._abort_run if may_exit else None, is_distributed=is_distributed
        )
        self._ending: StopTraining | None = None  # Set when all ranks have stopped together.

    def __enter__(self) -> Self:
        self._signals.__enter__()
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        status, reason = get_exit_status(error or self._ending)
        try:
            with self._signals.deferring():
                with self._signals.without_peer_timeout():
                    self._reporter.finish(status, reason or None)
                    if self._after_finish is not None:
                        self._after_finish(status)
                if self.group and self._ending and error in (None, self._ending):
                    # `mlx.launch` ends the job when one rank exits with an error, so all wait here.
                    all_gather([0], self.group)
        finally:
            self._signals.__exit__()
        if self._signals.received and status not in ("failed", "diverged"):
            raise self._signals.to_exception() from None
        return isinstance(error, StopTraining) and status == "stopped"

    def deferring_signals(self) -> AbstractContextManager[None]:
        """Return a context in which a signal is only recorded, for `vote` to act on."""
        return self._signals.deferring()

    def without_peer_timeout(self) -> AbstractContextManager[None]:
        """Return a context for work that waits for no other rank, and may take any time."""
        return self._signals.without_peer_timeout()

    def record_progress(self) -> None:
        """Record that the main thread is not stuck waiting for another rank."""
        self._signals.record_progress()

    @property
    def has_deferred_signal(self) -> bool:
        """Whether a stop signal came during the steps."""
        return self._signals.was_deferred

    def vote(
        self, step: int, local_stop: StopTraining | None = None, *, wants_save: bool = False
    ) -> bool:
        """Agree with the other ranks on whether to stop or to save. Every rank must call this.

        Args:
            step: The number of steps done.
            local_stop: This rank's reason to stop, if it has one.
            wants_save: Whether this rank wants a checkpoint.

        Returns:
            Whether any rank wants a checkpoint, since all have to write it together.

        Raises:
            StopTraining: On every rank, if any rank has had a signal or has a reason to stop.
        """
        diverged = local_stop is not None and local_stop.status == "diverged"
        signal_number = self._signals.received
        stopped = local_stop is not None
        if self.group is not None:
            votes = all_gather([diverged, signal_number, stopped, wants_save], self.group)
            diverged, signal_number, stopped, wants_save = votes.max(axis=0)
        if diverged:
            if local_stop is not None and local_stop.status == "diverged":
                raise local_stop
            raise StopTraining(_STOPPED_BY_ANOTHER_RANK, "diverged")
        if signal_number:
            self._signals.received = int(signal_number)
            raise StopTraining(f"by a signal at step {step:,}", "interrupted")
        if stopped:
            raise local_stop or StopTraining(_STOPPED_BY_ANOTHER_RANK)
        return bool(wants_save)

    def record_ending(self, ending: StopTraining) -> None:
        """Record that all ranks have stopped training together, and that only saving is left."""
        self._signals.is_stopping = bool(self._signals.received)
        self._ending = ending

    def stop_if_signalled(self, step: int) -> None:
        """Raise `StopTraining` on every rank if any has had a signal.

        Every rank must call this, before work that follows the training.
        """
        try:
            self.vote(step)
        except StopTraining as ending:
            self.record_ending(ending)
            raise

    def _abort_run(self) -> None:
        run = self._reporter.chain_link.run
        if run is not None:
            run.abort()
