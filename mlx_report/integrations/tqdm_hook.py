"""Run our code between the steps of a trainer that loops over `tqdm(range(1, iters + 1))`.

mlx-vlm and mlx-lm-lora both loop like that. Replacing the range also lets their count start at a
checkpoint, so that their schedule of validations and reports stays the same across a resume.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from mlx_report.integrations.patching import LoopEnded, patched
from mlx_report.integrations.trainer_protocol import PreparedTraining, StepIterator, TrainingHost
from mlx_report.integrations.trainer_reports import ReportCorrector
from mlx_report.utils.messages import warn
from mlx_report.utils.ranks import get_rank


class TqdmHook:
    """Replaces the range in a trainer's `tqdm` loop with our own step iterator.

    Args:
        module: The module that defines the training function.
        args: That function's settings. Its own saves are turned off once the hook is active.

    Attributes:
        is_active: The trainer has started the expected loop, and now runs our steps.
    """

    def __init__(self, module: Any, args: Any) -> None:
        self._module = module
        self._args = args
        self.is_active = False

    @contextlib.contextmanager
    def install(self, steps: Iterator[int], steps_done: int) -> Iterator[None]:
        """Patch the module's `tqdm` for a `with` block that calls the training function."""
        if not hasattr(self._module, "tqdm"):
            yield
            return
        hook = self
        total = self._args.iters

        def iterate_then_leave_loop() -> Iterator[int]:
            yield from steps
            raise LoopEnded

        class HookedTqdm(self._module.tqdm):  # type: ignore[misc, name-defined]
            def __init__(self, iterable: Any = None, *args: Any, **kwargs: Any) -> None:
                is_training_loop = type(iterable) is range and iterable == range(1, total + 1)
                if is_training_loop and not hook.is_active:
                    hook.is_active = True
                    hook._args.steps_per_save = sys.maxsize
                    iterable = iterate_then_leave_loop()
                    kwargs |= {"total": total, "initial": steps_done}
                super().__init__(iterable, *args, **kwargs)

        with patched(self._module, tqdm=HookedTqdm), contextlib.suppress(LoopEnded):
            yield


@dataclass(kw_only=True)
class TqdmTraining(PreparedTraining):
    """A training in which the trainer validates and reports, and a `TqdmHook` supplies the steps.

    Attributes:
        package: The trainer's name, for messages.
        resumes_exactly: A resumed run gives the same weights as an uninterrupted one.
        start: Calls the trainer's training function.
    """

    package: str
    hook: TqdmHook
    corrector: ReportCorrector
    host: TrainingHost
    resumes_exactly: bool
    start: Callable[[StepIterator], None]

    def train(self, steps: StepIterator) -> None:
        self.corrector.before_first_report = self._fall_back_if_hook_missed
        self.corrector.measure = steps.measure
        with self.hook.install(iter(steps), steps.done):
            self.start(steps)

    def _fall_back_if_hook_missed(self) -> None:
        if not self.hook.is_active:
            self.host.fall_back(
                f"this version of {self.package} counts steps in an unsupported way"
            )

    def state_dict(self) -> dict[str, Any]:
        return self.corrector.state_dict()

    def resume(self, step: int, state: dict[str, Any]) -> None:
        if not self.resumes_exactly and get_rank() == 0:
            warn(
                "this training mode restores its weights and optimizer, but the resume is not "
                "bit-exact"
            )
        self.corrector.resume(step, state)
