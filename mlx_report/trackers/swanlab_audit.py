"""Noticing the values that SwanLab loses.

It converts, stores and uploads on its own threads, and only prints what goes wrong there. It has
no public way to ask, so this watches the methods of the run's core.
"""

from collections.abc import Callable, Container
from typing import Any

from mlx_report.core.messages import describe
from mlx_report.trackers.protocol import RecordsLost

_METRIC_KINDS = ("scalar", "media", "histogram")


class Audit:
    """Follows the values of our series through one SwanLab run."""

    def __init__(self, run: Any, series: Container[str]) -> None:
        self.values_logged = 0
        self._values_converted = 0
        self._series = series
        self._problem: str | None = None
        core = run._core
        for method in ("upsert_scalars", "upsert_media", "upsert_histograms"):
            self._watch(core, method, self._count)
        self._watch(core, "_store_records")
        self._watch(core, "deliver_run_finish", self._check_response)
        self._watch(core, "confirm_run_finish", self._check_response)
        self._watch(getattr(core, "_transport", None), "_dispatcher", self._check_upload)

    def check(self, *, finished: bool) -> None:
        """Raise RecordsLost if a value was lost. Until the run has finished, some may be queued."""
        if self._problem is not None:
            raise RecordsLost(self._problem)
        missing = self.values_logged - self._values_converted
        if finished and missing > 0:
            raise RecordsLost(f"it dropped {missing:,} of {self.values_logged:,} values")

    def _watch(self, owner: Any, name: str, inspect: Callable[..., None] | None = None) -> None:
        """Note a method's errors, and show its result and arguments to `inspect`."""
        method = getattr(owner, name, None)
        if method is None:  # An offline run has no transport.
            return

        def watched(*arguments: Any) -> Any:
            try:
                result = method(*arguments)
            except OSError as error:
                self._note(describe(error))
                raise
            if inspect is not None:
                inspect(result, *arguments)
            return result

        setattr(owner, name, watched)

    def _count(self, _result: None, values: list[Any]) -> None:
        self._values_converted += sum(value.key in self._series for value in values)

    def _check_response(self, response: Any, *_request: Any) -> None:
        if not response.success:
            self._note(response.message)

    def _check_upload(self, result: Any, _records: list[Any]) -> None:
        """Note a failure whose values SwanLab will not try again."""
        to_retry = {id(record) for record in result.remaining_records}
        for failure in result.failures:
            dropped = (record for record in failure.records if id(record) not in to_retry)
            if any(record.WhichOneof("record_type") in _METRIC_KINDS for record in dropped):
                self._note(failure.message)

    def _note(self, problem: str) -> None:
        self._problem = self._problem or problem
