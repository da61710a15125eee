"""What a fine-tune says before its first step: the plan, and what will not do what was meant."""

import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlx_report.analysis.findings.data_problems import DataReport, merge_problems
from mlx_report.data.inspection import SplitInspector
from mlx_report.data.problems import build_report, check_unread_split
from mlx_report.integrations.mlx_lm import data as mlx_lm_data
from mlx_report.integrations.mlx_lm.data import find_misnamed_files
from mlx_report.integrations.mlx_lm.settings import LoraTrainingConfig
from mlx_report.integrations.mlx_lm.settings_checks import find_ineffective_settings
from mlx_report.integrations.mlx_lm.training import TrainCall
from mlx_report.loop.model_summary import iter_parameters
from mlx_report.runs.events import Note
from mlx_report.utils.formatting import format_bytes, format_count, pretty_int

_SECONDS = {"train": 2.0, "valid": 0.5, "test": 0.5}  # for which each split is tokenized
_LEAST_ROWS = 100  # Checked whatever the time, so that a busy machine hides nothing in a small set.
MOMENTS = {"adam": 2, "adamw": 2, "muon": 1, "sgd": 1, "adafactor": 0}  # arrays per weight
_PAGE_BYTES = 5_000_000
_MOST_LINES = 6


@dataclass(frozen=True)
class Preflight:
    """`sizes` are reported at step 0, `lines` are printed, and `notes` are kept as findings.

    `training` is the whole training set, if it could be looked at.
    """

    sizes: dict[str, int]
    lines: list[str]
    notes: list[Note]
    training: SplitInspector | None


def preflight(training: TrainCall, settings: LoraTrainingConfig, step: int) -> Preflight:
    """`step` is where a resume starts. Nothing here draws from a global generator."""
    weights = list(iter_parameters(training.model))
    trained = [each for each in weights if each.trainable]
    sizes = {
        "trainable_parameters": sum(each.weights for each in trained),
        "total_parameters": sum(each.weights for each in weights),
        "train_examples": len(training.train_set),
        "val_examples": len(training.val_set),
    }
    lines = _plan(sizes, sum(each.nbytes for each in trained), training, settings, step)
    problems = find_ineffective_settings(training, settings, step)
    inspected = None
    if training.tokenizer is not None:
        data, inspected = _check_data(training, settings)
        problems, figures = [*merge_problems(data.problems), *problems], data.splits["train"]
        sizes |= {"checked_examples": figures.checked, "truncated_examples": figures.truncated}
        if data.answer_after:
            lines.append(f"Answers are taken to begin after {data.answer_after!r}")
        lines += filter(None, [data.prompt_share_warning])
        if sampled := [each for each in data.splits.values() if each.checked < each.rows]:
            counts = (f"{each.checked:,} of {each.rows:,} rows in {each.file}" for each in sampled)
            lines.append(f"Checked a sample: {', '.join(counts)}. `mlx_report check` takes all")
    lines += [f"{'!' if each.harms else 'i'} {each.message}" for each in problems[:_MOST_LINES]]
    if problems[_MOST_LINES:]:
        lines.append(f"`mlx_report show` has {len(problems) - _MOST_LINES} more")
    notes = [
        Note(p.kind, p.message, str(p.advice), p.harms) for p in [*problems, *settings.problems]
    ]
    return Preflight(sizes, lines, notes, inspected)


def _check_data(
    training: TrainCall, settings: LoraTrainingConfig
) -> tuple[DataReport, SplitInspector]:
    """Every row is looked at, since a leak can be anywhere. Tokenizing takes a sample."""
    splits = {}
    test_set = training.sources["test"].rows if settings.test else ()
    datasets = {"train": training.train_set, "valid": training.val_set, "test": test_set}
    for name, cached in datasets.items():
        rows, source = mlx_lm_data.unwrap_dataset(cached), training.sources[name]
        if not len(rows):
            continue
        split = splits[name] = SplitInspector(
            source, training.tokenizer, training.args.max_seq_length
        )
        row_format, deadline = mlx_lm_data.RowFormat(rows), time.monotonic() + _SECONDS[name]
        for done, index in enumerate(np.random.default_rng(0).permutation(len(rows)).tolist()):
            tokenize = done < _LEAST_ROWS or time.monotonic() < deadline
            split.add(index, rows[index], row_format, tokenize=tokenize)
    is_local = mlx_lm_data.is_local(settings.values)
    misnamed = find_misnamed_files(Path(settings.data)) if is_local else {}
    unread = [misnamed["valid"]] if "valid" in misnamed else []
    found = build_report(splits, 0, [*unread, *check_unread_split(training.sources["valid"])])
    return found, splits["train"]


def _plan(
    sizes: dict[str, int],
    weight_bytes: int,
    training: TrainCall,
    settings: LoraTrainingConfig,
    step: int,
) -> list[str]:
    args, trainable = training.args, sizes["trainable_parameters"]
    steps, every = max(args.iters, 0), abs(args.steps_per_save)
    epochs = steps / max(sizes["train_examples"] // args.batch_size, 1)
    # mlx-lm's files, and the new one of a save in progress; the best, twice; two checkpoints.
    copies = steps // every - step // every + 2
    if sizes["val_examples"] and not settings.no_keep_best:
        copies += 2
    if not settings.no_checkpoints:
        copies += 2 * (2 + MOMENTS.get(settings.optimizer.lower(), 2))
    needed = copies * weight_bytes + _PAGE_BYTES
    free = shutil.disk_usage(settings.adapter_path).free
    lines = [
        f"Training {pretty_int(trainable)} of {pretty_int(sizes['total_parameters'])} parameters "
        f"({trainable / sizes['total_parameters']:.2%}) on {sizes['train_examples']:,} examples",
        f"Plan: {format_count(steps, 'step')}, {epochs:,.3g} epochs, "
        f"{format_count(steps // args.grad_accumulation_steps, 'optimizer update')}; "
        f"disk up to {format_bytes(needed)}, of {format_bytes(free)} free",
    ]
    if needed > free:
        lines.append("! That may not fit. A higher --save-every or --no-checkpoints needs less")
    return lines
