"""The checks before a fine-tune's first step: its plan, and problems in its data or settings."""

import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlx_report.analysis.findings.data_problems import DataReport, merge_problems
from mlx_report.data.inspection import SplitInspector
from mlx_report.data.problems import build_report, check_unread_split
from mlx_report.integrations.mlx_lm import data as mlx_lm_data
from mlx_report.integrations.mlx_lm.settings import LoraTrainingConfig
from mlx_report.integrations.mlx_lm.settings_checks import find_ineffective_settings
from mlx_report.integrations.mlx_lm.training import TrainCall
from mlx_report.loop.model_summary import iter_parameters
from mlx_report.runs.events import Note
from mlx_report.utils.formatting import format_bytes, format_count, pretty_int

# How long each split is tokenized for. The first rows are tokenized however long that takes, so
# that a busy machine hides no problem in a small dataset.
_TOKENIZE_SECONDS = {"train": 2.0, "valid": 0.5, "test": 0.5}
_MIN_TOKENIZED_ROWS = 100

_OPTIMIZER_ARRAYS = {"adam": 2, "adamw": 2, "muon": 1, "sgd": 1, "adafactor": 0}
_HTML_REPORT_BYTES = 5_000_000
_MAX_PRINTED_PROBLEMS = 6


@dataclass(frozen=True, kw_only=True)
class PreflightResult:
    """What the checks before the first step found.

    Attributes:
        sizes: The counts of parameters and examples, to report at step 0.
        lines: The text to print.
        notes: The problems, to store in the run as findings.
        train_split: The inspection of the whole training set. None without a tokenizer.
    """

    sizes: dict[str, int]
    lines: list[str]
    notes: list[Note]
    train_split: SplitInspector | None


def count_optimizer_arrays(optimizer: str) -> int:
    """Return how many state arrays an optimizer keeps per weight. An unknown one counts as Adam."""
    return _OPTIMIZER_ARRAYS.get(optimizer.lower(), 2)


def run_preflight(call: TrainCall, config: LoraTrainingConfig, step: int) -> PreflightResult:
    """Describe the training plan, and check the data and the settings for problems.

    Nothing here draws from a global random generator, so training is unaffected.

    Args:
        step: The step that the run starts from, which is 0 unless it is resumed.
    """
    parameters = list(iter_parameters(call.model))
    trainable = [parameter for parameter in parameters if parameter.trainable]
    sizes = {
        "trainable_parameters": sum(parameter.weights for parameter in trainable),
        "total_parameters": sum(parameter.weights for parameter in parameters),
        "train_examples": len(call.train_set),
        "val_examples": len(call.val_set),
    }
    disk_bytes = _estimate_disk_usage(call, config, step)
    lines = _describe_plan(call, config, sizes, disk_bytes)
    problems = find_ineffective_settings(call, config, step)

    train_split = None
    if call.tokenizer is not None:
        data_report, train_split = _check_data(call, config)
        problems = [*merge_problems(data_report.problems), *problems]
        sizes["checked_examples"] = data_report.splits["train"].checked
        sizes["truncated_examples"] = data_report.splits["train"].truncated
        lines += _describe_data(data_report)

    for problem in problems[:_MAX_PRINTED_PROBLEMS]:
        marker = "!" if problem.harms else "i"
        lines.append(f"{marker} {problem.message}")
    if len(problems) > _MAX_PRINTED_PROBLEMS:
        lines.append(f"`mlx_report show` lists {len(problems) - _MAX_PRINTED_PROBLEMS} more")
    notes = [
        Note(
            kind=problem.kind,
            message=problem.message,
            advice=str(problem.advice),
            alarm=problem.harms,
        )
        for problem in [*problems, *config.problems]
    ]
    return PreflightResult(sizes=sizes, lines=lines, notes=notes, train_split=train_split)


def _check_data(call: TrainCall, config: LoraTrainingConfig) -> tuple[DataReport, SplitInspector]:
    """Inspect every split, and return the report and the training split's inspection."""
    datasets = {"train": call.train_set, "valid": call.val_set}
    if config.test:
        datasets["test"] = call.sources["test"].rows
    splits = {}
    for name, dataset in datasets.items():
        rows = mlx_lm_data.unwrap_dataset(dataset)
        if len(rows):
            splits[name] = _inspect_split(call, name, rows)

    file_problems = []
    if mlx_lm_data.is_local(config.values):
        misnamed = mlx_lm_data.find_misnamed_files(Path(config.data))
        if "valid" in misnamed:
            file_problems.append(misnamed["valid"])
    file_problems.extend(check_unread_split(call.sources["valid"]))
    return build_report(splits, 0, file_problems), splits["train"]


def _inspect_split(call: TrainCall, name: str, rows: Any) -> SplitInspector:
    """Inspect every row, since a leak can be anywhere, but tokenize only a random sample."""
    inspector = SplitInspector(call.sources[name], call.tokenizer, call.args.max_seq_length)
    row_format = mlx_lm_data.RowFormat(rows)
    deadline = time.monotonic() + _TOKENIZE_SECONDS[name]
    shuffled_indices = np.random.default_rng(0).permutation(len(rows)).tolist()
    for rows_done, index in enumerate(shuffled_indices):
        tokenize = rows_done < _MIN_TOKENIZED_ROWS or time.monotonic() < deadline
        inspector.add(index, rows[index], row_format, tokenize=tokenize)
    return inspector


def _describe_data(report: DataReport) -> list[str]:
    """Return lines on where answers begin, on long prompts, and on splits checked only in part."""
    lines = []
    if report.answer_after:
        lines.append(f"Assuming that answers begin after {report.answer_after!r}")
    if report.prompt_share_warning:
        lines.append(report.prompt_share_warning)
    partial_counts = [
        f"{split.checked:,} of {split.rows:,} rows in {split.file}"
        for split in report.splits.values()
        if split.checked < split.rows
    ]
    if partial_counts:
        lines.append(
            f"Checked a sample: {', '.join(partial_counts)}. Run `mlx_report check` to check "
            "every row"
        )
    return lines


def _estimate_disk_usage(call: TrainCall, config: LoraTrainingConfig, step: int) -> int:
    """Return the most bytes that the run will write from `step` on."""
    total_steps = max(call.args.iters, 0)
    interval = abs(call.args.steps_per_save)
    intermediate_saves: int = total_steps // interval - step // interval
    copies = intermediate_saves + 2  # The top-level weights, and a save in progress.
    if len(call.val_set) and not config.no_keep_best:
        copies += 2  # The best weights, in the run and at the top level.
    if not config.no_checkpoints:
        copies += 2 * (2 + count_optimizer_arrays(config.optimizer))  # Two checkpoints.
    return copies * call.trainable_bytes + _HTML_REPORT_BYTES


def _describe_plan(
    call: TrainCall, config: LoraTrainingConfig, sizes: dict[str, int], disk_bytes: int
) -> list[str]:
    """Return lines on what will be trained, for how long, and how much disk space that takes."""
    args = call.args
    trainable = sizes["trainable_parameters"]
    total = sizes["total_parameters"]
    steps = max(args.iters, 0)
    steps_per_epoch = max(sizes["train_examples"] // args.batch_size, 1)
    epochs = f"{steps / steps_per_epoch:,.3g}"
    free_bytes = shutil.disk_usage(config.adapter_path).free
    lines = [
        f"Training {pretty_int(trainable)} of {pretty_int(total)} parameters "
        f"({trainable / total:.2%}) on {sizes['train_examples']:,} examples",
        f"Plan: {format_count(steps, 'step')}, {epochs} {'epoch' if epochs == '1' else 'epochs'}, "
        f"{format_count(steps // args.grad_accumulation_steps, 'optimizer update')}; "
        f"disk up to {format_bytes(disk_bytes)}, of {format_bytes(free_bytes)} free",
    ]
    validated = args.val_batches * args.batch_size
    if 0 < validated < len(call.val_set):
        lines.append(
            f"Validating on {validated:,} of {len(call.val_set):,} examples. To use more, raise "
            "--val-batches"
        )
    if disk_bytes > free_bytes:
        lines.append(
            "! The disk may fill up. To use less space, raise --save-every or pass --no-checkpoints"
        )
    return lines
