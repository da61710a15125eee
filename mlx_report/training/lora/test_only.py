"""Handle `--test` without `--train`: compute an adapter's test loss, and log it to its run."""

import contextlib
import time
from pathlib import Path

from mlx_report.analysis.findings.commands import get_run_argument
from mlx_report.callbacks.delivery.sync import sync_run
from mlx_report.callbacks.reporter import Reporter
from mlx_report.data.leaks import RowHashes, find_leaked_indices, hash_source
from mlx_report.data.splits import read_split
from mlx_report.data.trained_rows import load_trained_rows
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
from mlx_report.utils.formatting import escape_unprintable, format_count
from mlx_report.utils.messages import UsageError, describe_error, print_line, warn
from mlx_report.utils.metrics import LEAKED_TEST_KEY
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
    if weights is not None:
        with contextlib.suppress(UsageError):  # Their settings or their rows may be gone.
            trained = load_trained_rows([weights], None).tables
            metrics |= build_leak_report(config, trained, weights.run)
    if metrics.get(LEAKED_TEST_KEY):
        rows = format_count(int(metrics[LEAKED_TEST_KEY]), "test row")
        warn(f"the test loss is optimistic: {rows} leaked from the training set")
    if (
        weights
        and weights.run
        and weights.step is not None
        and get_file_stamp(weights.file) == weights.file_stamp  # Not replaced during the test.
    ):
        _try_log_to_existing_run(weights.run.path, weights.step, metrics, trackers)
    elif trackers:  # Trackers are fed from a run's journal, so there has to be a run.
        _log_to_new_run(config, metrics)


def build_leak_report(
    config: LoraTrainingConfig, trained: list[RowHashes], run: StoredRun | None
) -> dict[str, float]:
    """Return the number of test rows that were trained on, to log with the test loss.

    The report is empty if there are none, unless it has to correct the count of an earlier test.
    """
    try:
        source = read_split(config, "test", None)
    except UsageError:
        return {}
    leaked = len(find_leaked_indices(hash_source(source), trained)) if source else 0
    has_earlier_count = run is not None and LEAKED_TEST_KEY in run.keys()
    return {LEAKED_TEST_KEY: leaked} if leaked or has_earlier_count else {}


def _try_log_to_existing_run(
    run_folder: Path, step: int, metrics: dict[str, float], trackers: dict[str, Tracker]
) -> None:
    """Append metrics to an ended run, and sync its trackers. Only warn if that fails."""
    try:
        add_to_ended_run(run_folder, [Report(step=step, time=time.time(), values=metrics)])
    except (OSError, UsageError) as error:
        warn(f"cannot save the result to {run_folder} ({describe_error(error)})")
        return
    run = StoredRun(run_folder)
    print_line(escape_unprintable(f"Saved to the run in {get_run_argument(run)}, at step {step:,}"))
    for _, line in sync_run(run, trackers, again=False):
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
    message = f"No run was found for these weights, so the result was saved to {reporter.path}"
    print_line(escape_unprintable(message))
