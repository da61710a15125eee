"""Handle `--test` without `--train`: compute an adapter's test loss, and log it to its run."""

import time
from pathlib import Path

from mlx_report.callbacks.delivery.sync import sync_run
from mlx_report.callbacks.reporter import Reporter
from mlx_report.integrations.mlx_lm import hooks
from mlx_report.integrations.mlx_lm.settings import LoraTrainingConfig
from mlx_report.integrations.trackers.protocol import Tracker
from mlx_report.integrations.trackers.registry import resolve_trackers
from mlx_report.runs.events import Report
from mlx_report.runs.journal import add_to_ended_run
from mlx_report.runs.layout import WEIGHTS_FILE
from mlx_report.runs.run import StoredRun
from mlx_report.runs.weights import identify_weights
from mlx_report.training.lora.reports import build_test_report
from mlx_report.utils.files import get_file_stamp
from mlx_report.utils.formatting import escape_unprintable
from mlx_report.utils.messages import UsageError, describe_error, print_line, warn
from mlx_report.utils.ranks import get_rank


def run_test_only(config: LoraTrainingConfig) -> None:
    """Run mlx-lm's test, and add the result to the run that trained the weights.

    If no run here trained them, a new run is created only when there are trackers to report to.

    Raises:
        UsageError: A tracker, the model, the data or the adapter cannot be loaded.
    """
    weights = None
    if config.adapter_path:
        weights = identify_weights(Path(config.adapter_path, WEIGHTS_FILE))
    losses: list[float] = []
    try:
        trackers = resolve_trackers(config.report_to)
        hooks.run_plain(config.to_mlx_lm_args(), None, lambda loss, _: losses.append(loss))
    except UsageError:
        raise
    except (ImportError, OSError, ValueError) as error:
        raise UsageError(f"mlx-lm could not test: {describe_error(error)}") from error
    if get_rank() != 0 or not losses:
        return

    metrics = build_test_report(losses[-1])
    if (
        weights
        and weights.run
        and weights.step is not None
        and get_file_stamp(weights.file) == weights.file_stamp  # Not replaced during the test.
    ):
        _try_log_to_existing_run(weights.run.path, weights.step, metrics, trackers)
    elif trackers:  # Trackers are fed from a run's journal, so there has to be a run.
        _log_to_new_run(config, metrics)


def _try_log_to_existing_run(
    run_folder: Path, step: int, metrics: dict[str, float], trackers: dict[str, Tracker]
) -> None:
    """Append metrics to an ended run, and sync its trackers. Only warn if that fails."""
    try:
        add_to_ended_run(run_folder, [Report(step=step, time=time.time(), values=metrics)])
    except (OSError, UsageError) as error:
        warn(f"the result is not kept with {run_folder} ({describe_error(error)})")
        return
    print_line(escape_unprintable(f"Kept with {run_folder}, at step {step:,}"))
    for _, line in sync_run(StoredRun(run_folder), trackers, again=False):
        print_line(line)


def _log_to_new_run(config: LoraTrainingConfig, metrics: dict[str, float]) -> None:
    """Create a run that holds only these metrics."""
    with Reporter(
        config.report_to,
        project_name=config.project_name,
        name=config.run_name or "test",
        config=config.values,
        distributed=False,
    ) as reporter:
        reporter.log(metrics, 0)
    message = f"No run here made these weights, so the result is in {reporter.path}"
    print_line(escape_unprintable(message))
