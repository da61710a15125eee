"""`check --fit`: measure whether a fine-tune fits in memory, and find settings that do if not."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from mlx_report.integrations.mlx_lm.settings import LoraTrainingConfig
from mlx_report.integrations.mlx_lm.settings_checks import convert_epochs_to_iters
from mlx_report.training.fit.estimates import CostEstimate, ProbeRequest
from mlx_report.utils.config import to_json_config
from mlx_report.utils.messages import UsageError, warn
from mlx_report.utils.system.memory import MemoryLimit, get_memory_limit
from mlx_report.utils.system.subprocesses import start_process
from mlx_report.utils.training_config import to_cli_args

_MAX_DROPPED_FRACTION = 0.02  # Of the training rows that will be drawn.


@dataclass(frozen=True)
class SuggestedSettings:
    """Changes to the settings that make a fine-tune fit in memory.

    Attributes:
        measured: The cost with these changes.
        dropped_lines: The line numbers of the training rows that exceed the new length limit.
    """

    changes: dict[str, Any]
    measured: CostEstimate
    dropped_lines: list[int]

    @property
    def flags(self) -> list[str]:
        """The changes as command-line arguments."""
        return to_cli_args(self.changes)


@dataclass(frozen=True)
class FitReport:
    """The cost of a fine-tune, compared with the memory limit.

    Attributes:
        generates_text: The run will also generate answers, which the figures do not include.
        remedy: Settings that fit. None if the given ones do, or if none that were tried do.
    """

    measured: CostEstimate
    limit: MemoryLimit
    generates_text: bool
    remedy: SuggestedSettings | None = None

    @property
    def fits(self) -> bool:
        """Whether the given settings fit in memory."""
        return self.measured.required_memory <= self.limit.size


def estimate_fit(config: LoraTrainingConfig, gigabytes: float | None) -> FitReport:
    """Measure a fine-tune's cost and, if it does not fit, find the least harmful change that does.

    Args:
        gigabytes: The memory limit, or None for this machine's.

    Raises:
        UsageError: mlx-lm cannot train with these settings.
    """
    if gigabytes is None:
        limit = get_memory_limit()
    else:
        limit = MemoryLimit(gigabytes * 1e9, "--memory-limit")
    report = FitReport(
        measured=_run_probe(config, limit),
        limit=limit,
        generates_text=bool(config.scorer or config.sample_prompt or config.sample_rows),
    )
    if report.fits:
        return report
    for changes in _iter_candidate_changes(config, report.measured, limit):
        warn(f"trying {' '.join(to_cli_args(changes))}")
        cost = _run_probe(config.with_changes(**changes), limit)
        if cost.required_memory <= limit.size:
            max_length = changes.get("max_seq_length", config.max_seq_length)
            dropped = [line for line, tokens in report.measured.longest_rows if tokens > max_length]
            remedy = SuggestedSettings(
                changes=changes, measured=cost, dropped_lines=sorted(dropped)
            )
            return replace(report, remedy=remedy)
    return report


def _iter_candidate_changes(
    config: LoraTrainingConfig, cost: CostEstimate, limit: MemoryLimit
) -> Iterator[dict[str, Any]]:
    """Yield changes to the settings that save memory, from the least to the most harmful.

    Smaller batches and gradient checkpointing cost only time. After those, dropping a few long
    rows does less harm than training fewer layers.
    """
    if cost.is_lower_bound and config.fine_tune_type != "full":
        return  # The base model alone is too large.
    changes: dict[str, Any] = {}
    if not cost.is_lower_bound:
        for factor in _list_split_factors(config.batch_size, cost, limit):
            changes = _split_batches(config, factor)
            yield changes
        if not config.grad_checkpoint:
            changes = changes | {"grad_checkpoint": True}
            yield changes
    for length in _list_shorter_length_limits(cost):
        yield changes | {"max_seq_length": length}
    layers = (config.num_layers or 0) // 2
    while layers > 0:
        yield changes | {"num_layers": layers}
        layers //= 2


def _list_split_factors(batch_size: int, cost: CostEstimate, limit: MemoryLimit) -> list[int]:
    """List the divisors of the batch size that could shrink a batch enough, and always the last."""
    fraction_that_fits = (limit.size - cost.resident) / (cost.required_memory - cost.resident)
    divisors = [factor for factor in range(2, batch_size + 1) if batch_size % factor == 0]
    return [
        factor for factor in divisors if factor * fraction_that_fits >= 1 or factor == batch_size
    ]


def _split_batches(config: LoraTrainingConfig, factor: int) -> dict[str, Any]:
    """Return settings that divide the batch size by `factor`, and accumulate gradients instead.

    Each optimizer update gets as many rows as before, and validations and saves come after the
    same numbers of updates.
    """
    scaled_names = ["grad_accumulation_steps", "steps_per_eval", "save_every"]
    if config.epochs is None:
        scaled_names.append("iters")
    if config.val_batches > 0:
        scaled_names.append("val_batches")
    scaled = {name: getattr(config, name) * factor for name in scaled_names}
    return {"batch_size": config.batch_size // factor} | scaled


def _list_shorter_length_limits(cost: CostEstimate) -> list[int]:
    """List length limits that drop only a few rows, each at least a quarter below the last."""
    max_dropped = max(int(_MAX_DROPPED_FRACTION * cost.rows), 1)
    limits = []
    previous = cost.widest
    for _, tokens in cost.longest_rows[1 : max_dropped + 1]:
        if tokens <= 0.75 * previous:
            limits.append(tokens)
            previous = tokens
    return limits


def _run_probe(config: LoraTrainingConfig, limit: MemoryLimit) -> CostEstimate:
    """Measure the cost of one set of settings in a child process.

    Raises:
        UsageError: The process failed, or mlx-lm cannot train with these settings.
    """
    with tempfile.TemporaryDirectory() as folder:
        request_file = Path(folder, "request")
        result_file = Path(folder, "result")
        log_file = Path(folder, "log")
        overrides = {"adapter_path": folder, "report_to": None, "notify": None, "test": False}
        settings = to_json_config(convert_epochs_to_iters(config).values | overrides)
        request_file.write_bytes(msgspec.json.encode(ProbeRequest(settings, limit.size)))

        module = f"{__package__}.probe"
        command = [sys.executable, "-P", "-m", module, str(request_file), str(result_file)]
        with (
            log_file.open("wb") as log,
            start_process(*command, stdout=subprocess.DEVNULL, stderr=log.fileno()) as child,
        ):
            try:
                child.wait()
            finally:
                child.kill()

        if not result_file.exists():
            log_lines = log_file.read_text(errors="replace").strip().splitlines()
            reason = log_lines[-1] if log_lines else "it was killed"
            raise UsageError(f"the trial training run failed: {reason}")
        cost = msgspec.json.decode(result_file.read_bytes(), type=CostEstimate)
    if cost.error is not None:
        raise UsageError(cost.error)
    return cost
