"""`check --fit`: a fine-tune's cost and, if it does not fit, the least harmful settings that do."""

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
from mlx_report.training.fit.estimates import CostEstimate, Request
from mlx_report.utils.config import to_json_config
from mlx_report.utils.messages import UsageError, warn
from mlx_report.utils.system.memory import MemoryLimit, get_memory_limit
from mlx_report.utils.system.subprocesses import start_process
from mlx_report.utils.training_config import to_cli_args

_FEW_ROWS = 0.02  # of those drawn


@dataclass(frozen=True)
class SuggestedSettings:
    """Settings that fit. `dropped` are the training rows that their length limit leaves out."""

    changes: dict[str, Any]
    measured: CostEstimate
    dropped_lines: list[int]

    @property
    def flags(self) -> list[str]:
        return to_cli_args(self.changes)


@dataclass(frozen=True)
class FitReport:
    """`remedy` is None if the settings fit as they are, or if none that were tried do."""

    measured: CostEstimate
    limit: MemoryLimit
    generates_text: bool  # The run will also generate answers, which the figures leave out.
    remedy: SuggestedSettings | None = None

    @property
    def fits(self) -> bool:
        return self.measured.required_memory <= self.limit.size


def estimate_fit(training_config: LoraTrainingConfig, gigabytes: float | None) -> FitReport:
    """Raises UsageError if mlx-lm cannot train with these settings."""
    limit = (
        get_memory_limit() if gigabytes is None else MemoryLimit(gigabytes * 1e9, "--memory-limit")
    )
    generates = bool(
        training_config.scorer or training_config.sample_prompt or training_config.sample_rows
    )
    found = FitReport(_measure(training_config, limit), limit, generates)
    if found.fits:
        return found
    for changes in _ever_more_harmful(training_config, found.measured, limit):
        warn(f"trying {' '.join(to_cli_args(changes))}")
        latest = _measure(training_config.with_changes(**changes), limit)
        if latest.required_memory <= limit.size:
            most = changes.get("max_seq_length", training_config.max_seq_length)
            dropped = [number for number, tokens in found.measured.longest_rows if tokens > most]
            return replace(found, remedy=SuggestedSettings(changes, latest, sorted(dropped)))
    return found


def _ever_more_harmful(
    training_config: LoraTrainingConfig, measured: CostEstimate, limit: MemoryLimit
) -> Iterator[dict[str, Any]]:
    """The first two cost only time. Dropping a few rows costs less than training fewer layers."""
    changes: dict[str, Any] = {}
    if not measured.is_a_lower_bound:
        room = (limit.size - measured.resident) / (measured.required_memory - measured.resident)
        for parts in (
            n
            for n in range(2, training_config.batch_size + 1)
            if training_config.batch_size % n == 0
        ):
            changes = _in_parts(training_config, parts)
            if parts * room >= 1 or parts == training_config.batch_size:  # Fewer have no hope.
                yield changes
    elif training_config.fine_tune_type != "full":  # The base alone is too large.
        return
    if not training_config.grad_checkpoint and not measured.is_a_lower_bound:
        yield (changes := changes | {"grad_checkpoint": True})
    for length in _shorter_limits(measured):
        yield changes | {"max_seq_length": length}
    layers = training_config.num_layers or 0
    while (layers := layers // 2) > 0:
        yield changes | {"num_layers": layers}


def _in_parts(training_config: LoraTrainingConfig, parts: int) -> dict[str, Any]:
    """The same rows in each update, and the same timetable in updates."""
    counts = ["grad_accumulation_steps", "steps_per_eval", "save_every"]
    counts += ["iters"] if training_config.epochs is None else []
    counts += ["val_batches"] if training_config.val_batches > 0 else []
    longer = {name: getattr(training_config, name) * parts for name in counts}
    return {"batch_size": training_config.batch_size // parts} | longer


def _shorter_limits(measured: CostEstimate) -> list[int]:
    """Those that leave out a few rows at most, and each a quarter shorter than the one before."""
    limits, few = [measured.widest], max(int(_FEW_ROWS * measured.rows), 1)
    for _, tokens in measured.longest_rows[1 : few + 1]:
        if tokens <= 0.75 * limits[-1]:
            limits.append(tokens)
    return limits[1:]


def _measure(training_config: LoraTrainingConfig, limit: MemoryLimit) -> CostEstimate:
    with tempfile.TemporaryDirectory() as folder:
        request, result, log = (Path(folder, name) for name in ("request", "result", "log"))
        own = {"adapter_path": folder, "report_to": None, "notify": None, "test": False}
        settings = to_json_config(convert_epochs_to_iters(training_config).values | own)
        request.write_bytes(msgspec.json.encode(Request(settings, limit.size)))
        command = [sys.executable, "-P", "-m", f"{__package__}.probe", str(request), str(result)]
        with (
            log.open("wb") as errors,
            start_process(*command, stdout=subprocess.DEVNULL, stderr=errors.fileno()) as child,
        ):
            try:
                child.wait()
            finally:
                child.kill()
        if not result.exists():
            said = log.read_text(errors="replace").strip().splitlines() or ["it was killed"]
            raise UsageError(f"the trial of the training failed: {said[-1]}")
        measured = msgspec.json.decode(result.read_bytes(), type=CostEstimate)
    if measured.error is not None:
        raise UsageError(f"mlx-lm cannot train with these settings: {measured.error}")
    return measured
