"""A way in between the steps of a trainer that loops over `tqdm(range(1, iters + 1))`.

mlx-vlm and mlx-lm-lora both do. Standing in for that range also lets their count start at a
checkpoint, so that their timetable of validations and reports holds across a resume.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from mlx_report.integrations.patching import LoopEnded, patched
from mlx_report.integrations.trainer_protocol import Host, PreparedTraining, Steps
from mlx_report.integrations.trainer_reports import ReportCorrector
from mlx_report.utils.messages import warn
from mlx_report.utils.ranks import get_rank


class StepBar:
    """Runs a trainer's loop over our steps.

    Args:
        module: The module of the training function.
        args: That function's settings. Its own saves are turned off once the steps are ours.
    """

    def __init__(self, module: Any, args: Any) -> None:
        self._module, self._args = module, args
        self.is_ours = False

    @contextlib.contextmanager
    def counting(self, steps: Iterator[int], done: int) -> Iterator[None]:
        """Within this, call the training function. `is_ours` says whether the hook took."""
        if not hasattr(self._module, "tqdm"):
            yield
            return
        bar, total = self, self._args.iters

        def ours() -> Iterator[int]:
            yield from steps
            raise LoopEnded

        class Bar(self._module.tqdm):  # type: ignore[misc, name-defined]
            def __init__(self, iterable: Any = None, *args: Any, **kwargs: Any) -> None:
                if not bar.is_ours and type(iterable) is range and iterable == range(1, total + 1):
                    bar.is_ours, bar._args.steps_per_save = True, sys.maxsize
                    iterable, kwargs = ours(), kwargs | {"total": total, "initial": done}
                super().__init__(iterable, *args, **kwargs)

        with patched(self._module, tqdm=Bar), contextlib.suppress(LoopEnded):
            yield


@dataclass(kw_only=True)
class BarTraining(PreparedTraining):
    """That of a trainer which validates and reports by itself, and counts with a `StepBar`.

    Attributes:
        start: Calls the trainer's training function.
    """

    package: str
    bar: StepBar
    reports: ReportCorrector
    host: Host
    resumes_exactly: bool
    start: Callable[[Steps], None]

    def train(self, steps: Steps) -> None:
        self.reports.before_first_report, self.reports.measure = self._check_the_hook, steps.measure
        with self.bar.counting(iter(steps), steps.done):
            self.start(steps)

    def _check_the_hook(self) -> None:
        if not self.bar.is_ours:
            self.host.fall_back(f"this {self.package} counts its steps in another way")

    def state_dict(self) -> dict[str, Any]:
        return self.reports.state_dict()

    def resume(self, step: int, state: dict[str, Any]) -> None:
        if not self.resumes_exactly and get_rank() == 0:
            warn("this mode resumes with its weights and optimizer, but not bit for bit")
        self.reports.resume(step, state)
