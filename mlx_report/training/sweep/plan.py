"""The trials of a sweep, and the rounds of successive halving that they go through."""

import itertools
import math
import statistics
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlx_report.analysis.trials import get_stop_step, is_paused
from mlx_report.evaluation.tasks import ScoringConfig
from mlx_report.integrations.mlx_lm import compatibility
from mlx_report.integrations.mlx_lm import data as mlx_lm_data
from mlx_report.integrations.mlx_lm.settings import (
    LoraTrainingConfig,
    config_from_keywords,
    list_numeric_settings,
)
from mlx_report.integrations.mlx_lm.settings_checks import check_settings, convert_epochs_to_iters
from mlx_report.runs.run import StoredRun
from mlx_report.runs.search import list_runs_in_log_dir
from mlx_report.training.lora.reports import list_monitorable_keys
from mlx_report.training.steps import check_monitor
from mlx_report.utils.messages import UsageError, warn
from mlx_report.utils.training_config import to_flag

_MAX_TRIALS = 100
_MAX_HALVINGS = 3  # An eighth of the steps is the minimum for ranking settings.
_LEARNING_RATE_FACTORS = (0.1, 0.3, 1, 3, 10)
_TYPICAL_LEARNING_RATES = {"lora": 1e-4, "dora": 1e-4, "full": 1e-5}
# The sweep sets these itself, or they would prevent it from resuming a trial.
_REFUSED_SETTINGS = ("resume", "stop_at", "run_name", "no_checkpoints", "max_minutes")


@dataclass(frozen=True, eq=False)
class Trial:
    """One combination of the swept values, which is trained as an ordinary run.

    Attributes:
        values: Its value of each swept setting.
        config: All its settings. Its adapter folder is below the sweep's.
    """

    values: dict[str, float]
    config: LoraTrainingConfig

    @property
    def folder(self) -> Path:
        return Path(self.config.adapter_path)

    @property
    def name(self) -> str:
        return self.folder.name

    def get_stop_step(self, share: Fraction) -> int:
        """Return the step at which it has done a share of its training."""
        return get_stop_step(self.config.iters, self.config.steps_per_update, share)

    def find_run(self) -> StoredRun | None:
        """Read its latest run from disk."""
        return next(iter(list_runs_in_log_dir(self.folder)), None)


class Round(NamedTuple):
    """The best `trials` so far train until they have done `share` of their steps."""

    trials: int
    share: Fraction


@dataclass(frozen=True, kw_only=True)
class SweepPlan:
    """What a sweep is going to train.

    Attributes:
        grid: The values of each swept setting.
        notify: Where to send the sweep's one notification.
    """

    folder: Path
    grid: dict[str, list[float]]
    trials: list[Trial]
    rounds: list[Round]
    notify: list[str]

    @property
    def grid_steps(self) -> int:
        """The steps that training every trial to its end would take."""
        return sum(trial.config.iters for trial in self.trials)

    @property
    def share_of_grid(self) -> Fraction:
        """The planned steps, as a share of `grid_steps`."""
        total = Fraction(0)
        steps_done = Fraction(0)
        for current in self.rounds:
            steps = statistics.mean(
                Fraction(trial.get_stop_step(current.share)) for trial in self.trials
            )
            total += current.trials * (steps - steps_done)
            steps_done = steps
        return total / self.grid_steps


def make_plan(settings: dict[str, Any]) -> SweepPlan:
    """Check a sweep's settings, which are those of `fine_tune` with lists for numeric ones.

    Raises:
        UsageError: A setting cannot be used, or there is no validation to rank the trials by.
    """
    compatibility.require(compatibility.TRAINING_LOOP)
    numeric = list_numeric_settings()
    grid = {
        name: list(dict.fromkeys(values.tolist() if isinstance(values, np.ndarray) else values))
        for name, values in settings.items()
        if name in numeric and isinstance(values, list | tuple | range | np.ndarray)
    }
    if not all(grid.values()):
        raise UsageError("a list of values to sweep cannot be empty")
    fixed = settings | {name: values[0] for name, values in grid.items()} | {"train": True}
    grid = {name: values for name, values in grid.items() if len(values) > 1}
    config = config_from_keywords(fixed)
    _check_sweepable(config, grid)
    for problem in config.problems:  # The trials would print these only to their logs.
        warn(problem.message)
    if not grid:
        center = fixed.get("learning_rate") and config.learning_rate
        center = center or _TYPICAL_LEARNING_RATES[config.fine_tune_type or "lora"]
        grid["learning_rate"] = [
            float(f"{center * factor:.3g}") for factor in _LEARNING_RATE_FACTORS
        ]

    folder = Path(config.adapter_path)
    combinations = (
        dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())
    )
    trials = [_make_trial(fixed, values, folder) for values in combinations]
    return SweepPlan(
        folder=folder,
        grid=grid,
        trials=trials,
        rounds=_plan_rounds_for(trials),
        notify=config.notify or [],
    )


def _check_sweepable(config: LoraTrainingConfig, grid: dict[str, list[float]]) -> None:
    for name in _REFUSED_SETTINGS:
        if getattr(config, name):
            hint = ". Repeat the same command to continue a sweep" if name == "resume" else ""
            raise UsageError(f"sweep does not take {to_flag(name)}{hint}")
    # Without these checks, each trial would be launched only to refuse the same setting.
    ScoringConfig.from_training_config(config, config.scorer)
    check_monitor(config, list_monitorable_keys(config, has_validation=True, has_grad_norm=True))
    if config.epochs is None and config.iters < 1:
        raise UsageError(f"--iters must be greater than 0, not {config.iters}")
    for name in grid.keys() & {"iters", "epochs"}:
        raise UsageError(
            f"{to_flag(name)} cannot be swept. Pass the largest value: each trial keeps the "
            "weights of its best step"
        )
    count = math.prod(map(len, grid.values()))
    if count > _MAX_TRIALS:
        raise UsageError(f"these lists make {count:,} trials, and the limit is {_MAX_TRIALS}")
    lacks_file = (
        mlx_lm_data.is_local(config.values) and not Path(config.data, "valid.jsonl").is_file()
    )
    if lacks_file or not config.val_batches:
        cause = f"{config.data} has no valid.jsonl" if lacks_file else "--val-batches is 0"
        raise UsageError(f"sweep ranks its trials on a validation set, and {cause}")


def _make_trial(fixed: dict[str, Any], values: dict[str, float], folder: Path) -> Trial:
    config = config_from_keywords(fixed | values)
    name = ",".join(f"{setting}={value}" for setting, value in values.items())
    changes: dict[str, Any] = {
        "adapter_path": str(folder / name),
        "group": config.group or folder.resolve().name,
        "notify": None,
        "config": None,
    }
    if "learning_rate" in values and config.lr_schedule:
        # mlx-lm ignores `learning_rate` then. Each of its schedules takes the rate first.
        _, *other_arguments = config.lr_schedule["arguments"]
        arguments = [config.learning_rate, *other_arguments]
        changes["lr_schedule"] = config.lr_schedule | {"arguments": arguments}
    config = config.with_changes(**changes)
    check_settings(config)
    return Trial(values, convert_epochs_to_iters(config).with_changes(epochs=None))


def _plan_rounds_for(trials: list[Trial]) -> list[Round]:
    """Plan the rounds, beginning with the first one at which all the trials can be compared."""
    rounds = plan_rounds(len(trials), max(map(_get_earliest_share, trials)))
    # A longer list has an earlier first round, which the folder's existing trials never had.
    while len(rounds) > 1 and any(_has_missed(trial, rounds[0]) for trial in trials):
        rounds = plan_rounds(len(trials), rounds[1].share)
    return rounds


def _get_earliest_share(trial: Trial) -> Fraction:
    """Return the share of its steps that a trial must do: 1.5 times its warm-up, or one update."""
    config = trial.config
    warmup = int((config.lr_schedule or {}).get("warmup") or 0)
    updates = max(warmup * Fraction(3, 2), Fraction(1))
    return updates * config.steps_per_update / config.iters


def _has_missed(trial: Trial, current: Round) -> bool:
    """Return whether a paused trial has passed the end of a round without validating there."""
    run = trial.find_run()
    if run is None or run.objective is None or not is_paused(run):
        return False
    step = trial.get_stop_step(current.share)
    return step < (run.summary.step or 0) and step not in run.series(run.objective.key)[0]


def plan_rounds(trial_count: int, earliest: Fraction = Fraction(0)) -> list[Round]:
    """Plan rounds that double in length, and that cut the trials to one at a steady ratio.

    No trial is stopped before it has done the share `earliest` of its steps.
    """
    halvings = min(math.ceil(math.log2(trial_count)), _MAX_HALVINGS)
    shares = {
        min(max(Fraction(1, 2**power), earliest), Fraction(1)) for power in range(halvings + 1)
    }
    cuts = max(len(shares) - 1, 1)
    return [
        Round(round(trial_count ** (1 - index / cuts)), share)
        for index, share in enumerate(sorted(shares))
    ]
