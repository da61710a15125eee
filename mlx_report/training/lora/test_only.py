"""`--test` alone. The result belongs to the run that made the weights, and makes no run itself."""

import time
from pathlib import Path
from typing import Any

from mlx_report.callbacks.delivery.sync import sync_run
from mlx_report.callbacks.reporter import Reporter
from mlx_report.integrations.mlx_lm import hooks
from mlx_report.integrations.mlx_lm.settings import LoraTrainingConfig
from mlx_report.integrations.trackers.registry import resolve_trackers
from mlx_report.runs.events import Report
from mlx_report.runs.journal import add_to_ended_run
from mlx_report.runs.layout import WEIGHTS_FILE
from mlx_report.runs.run import StoredRun
from mlx_report.runs.weights import identify_weights
from mlx_report.training.lora.reports import test_report
from mlx_report.utils.files import get_file_stamp
from mlx_report.utils.formatting import escape_unprintable
from mlx_report.utils.messages import UsageError, describe_error, print_line, warn
from mlx_report.utils.ranks import get_rank


def test_alone(settings: LoraTrainingConfig) -> None:
    """Raises UsageError if a tracker, the model, the data or the adapter cannot be loaded."""
    losses: list[float] = []
    tested = (
        identify_weights(Path(settings.adapter_path, WEIGHTS_FILE))
        if settings.adapter_path
        else None
    )
    try:
        trackers = resolve_trackers(settings.report_to)
        hooks.run_plain(settings.to_mlx_lm_args(), None, lambda loss, _: losses.append(loss))
    except UsageError:
        raise
    except (ImportError, OSError, ValueError) as error:
        raise UsageError(f"mlx-lm could not test: {describe_error(error)}") from error
    if get_rank() != 0 or not losses:
        return
    values = test_report(losses[-1])
    if (
        tested
        and tested.run
        and tested.step is not None
        and get_file_stamp(tested.file) == tested.file_stamp
    ):
        run, step = tested.run, tested.step
        try:
            add_to_ended_run(run.path, [Report(step, time.time(), values)])
        except (OSError, UsageError) as error:
            warn(f"the result is not kept with {run.path} ({describe_error(error)})")
            return
        print_line(escape_unprintable(f"Kept with {run.path}, at step {step:,}"))
        for _, line in sync_run(StoredRun(run.path), trackers, again=False):
            print_line(line)
    elif trackers:  # They are fed from a journal, so there has to be one.
        names: dict[str, Any] = {
            "project_name": settings.project_name,
            "name": settings.run_name or "test",
        }
        with Reporter(
            settings.report_to, config=settings.values, distributed=False, **names
        ) as own:
            own.log(values, 0)
        print_line(
            escape_unprintable(f"No run here made these weights, so the result is in {own.path}")
        )
