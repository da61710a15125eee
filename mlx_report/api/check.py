"""`check()`: find problems in training data, and measure whether a run fits in memory."""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_report.analysis.findings.data_problems import DataProblem
from mlx_report.api.results import CommandResult, PathLike
from mlx_report.data import check as checking
from mlx_report.data.conversion.clean_copy import resolve_destination
from mlx_report.data.prompt_files import read_prompts
from mlx_report.data.replay import ReplayRequest, read_built_in_prompts
from mlx_report.evaluation.replay import ReplayGenerator
from mlx_report.integrations.mlx_lm import compatibility
from mlx_report.integrations.mlx_lm.settings import (
    LoraTrainingConfig,
    config_from_keywords,
    read_yaml,
)
from mlx_report.training.fit import memory_check
from mlx_report.utils.messages import UsageError
from mlx_report.utils.system.mac import keep_awake
from mlx_report.utils.system.secrets import Masker
from mlx_report.utils.training_config import to_cli_args
from mlx_report.views import check as view
from mlx_report.views import fit as fit_view

# The built-in prompts ask for short answers, and a user's own may not.
_MAX_REPLAY_TOKENS = 128
_MAX_CUSTOM_REPLAY_TOKENS = 512
_SETTINGS_OF_A_COPY = ("mask_prompt", "max_seq_length", "batch_size", "answer_after")


@dataclass(frozen=True, repr=False)
class Checked(CommandResult):
    """The result of `check()`.

    Attributes:
        problems: The problems in the data and the settings, with the most serious first.
        written: The number of rows in each split of the clean copy, if one was written.
        fit: The memory and time of real steps, if they were measured.
    """

    problems: list[DataProblem]
    written: dict[str, int] | None
    fit: memory_check.FitReport | None
    _result: checking.CheckResult
    _settings: LoraTrainingConfig
    _destination: Path | None

    @property
    def ok(self) -> bool:
        """Whether no problem would harm training, and `write` and `fit` succeeded if requested."""
        is_written = self._destination is None or self.written is not None
        problems = [*self.problems, *self._result.copy_problems]
        return (
            is_written
            and not any(problem.harms for problem in problems)
            and (self.fit is None or self.fit.fits)
        )

    def show(self) -> None:
        view.show_check(self._result, self._settings.max_seq_length)
        if self._result.copy is not None:
            view.show_copy(str(self._destination), self._result, _get_copy_flags(self._settings))
        view.show_single_facts(self._result)
        if self.fit:
            fit_view.show_fit(self.fit)

    def as_json(self) -> dict[str, Any]:
        fit = fit_view.as_json(self.fit) if self.fit else None
        return view.as_json(self._result) | {"fit": fit}


def check(
    *,
    write: PathLike | None = None,
    prompt_column: str | Sequence[str] = (),
    answer_column: str | None = None,
    encoding: str | None = None,
    train_mode: str | None = None,
    no_hold_out: bool = False,
    replay: int | None = None,
    replay_prompts: PathLike | None = None,
    fit: bool = False,
    memory_limit: float | None = None,
    **settings: Any,
) -> Checked:
    """Check training data, as `mlx_report check` does.

    Args:
        write: A new or empty folder for a clean copy of the data.
        prompt_column: The prompt column, or several columns to join. By default it is detected.
        answer_column: The answer column. By default it is detected.
        encoding: The encoding of the files that are not Unicode.
        train_mode: "sft", "dpo", "orpo" or "grpo". By default, preference pairs are detected.
        no_hold_out: Put every row into the copy's training file.
        replay: Add the base model's own answers to this many prompts to the copy's training rows.
        replay_prompts: A file of prompts, to use in place of the built-in ones.
        fit: Also run a few training steps, to measure memory and time.
        memory_limit: The memory limit for `fit`, in GB.
        settings: The keywords of `fine_tune`. `model` and `data` are required, unless a `config`
            file sets them.

    Raises:
        UsageError: A setting, the tokenizer or the data cannot be used.
    """
    compatibility.require(compatibility.DATA_CHECK)
    if fit:
        compatibility.require(compatibility.MEMORY_CHECK)
    _require_model_and_data(settings)
    if encoding is not None:
        _check_encoding(encoding, write)
    if memory_limit is not None and not (fit and 0 < memory_limit < math.inf):
        raise UsageError("--memory-limit needs --fit, and must be a number of GB greater than 0")
    if write is None and (no_hold_out or replay is not None):
        flag = "--no-hold-out" if no_hold_out else "--replay"
        raise UsageError(f"{flag} needs --write DIR, since the original data is never changed")
    if replay_prompts is not None and replay is None:
        raise UsageError("--replay-prompts needs --replay N, the number of rows to add")
    training_config = config_from_keywords(settings | {"train": True, "test": False})
    if train_mode:
        training_config = training_config.with_changes(train_mode=train_mode)
    columns = [prompt_column] if isinstance(prompt_column, str) else list(prompt_column)
    check_flags: dict[str, Any] = {
        "prompt_column": columns,
        "answer_column": answer_column,
        "train_mode": train_mode,
        "encoding": encoding,
        "replay": replay,
        "replay_prompts": replay_prompts,
    }
    command = ["mlx_report", "check", *to_cli_args(settings | check_flags)]
    with _prepare_replay(replay, replay_prompts, training_config) as replay_request:
        options = checking.CheckOptions(
            write=resolve_destination(Path(write)) if write else None,
            encoding=encoding,
            prompt_columns=columns,
            answer_column=answer_column,
            hold_out=not no_hold_out,
            replay=replay_request,
            command=Masker(settings).mask_command(command),
        )
        result = checking.check_data(training_config, options)
    fit_report = None
    if fit:
        fit_report = _measure_fit(result, training_config, options.write, memory_limit)
    return Checked(
        problems=result.report.problems,
        written=result.copy.written if result.copy else None,
        fit=fit_report,
        _result=result,
        _settings=training_config,
        _destination=options.write,
    )


def _get_copy_flags(training_config: LoraTrainingConfig) -> list[str]:
    """Return the flags that shaped a clean copy, where they differ from the defaults."""
    defaults = config_from_keywords({"train": True})
    changed = {}
    for name in _SETTINGS_OF_A_COPY:
        value = getattr(training_config, name)
        if value != getattr(defaults, name):
            changed[name] = value
    return to_cli_args(changed)


@contextlib.contextmanager
def _prepare_replay(
    count: int | None, file: PathLike | None, training_config: LoraTrainingConfig
) -> Iterator[ReplayRequest | None]:
    """Read the prompts of `--replay`, and free the model that answers them after the block."""
    if count is None:
        yield None
        return
    if isinstance(count, bool) or not isinstance(count, int) or count < 1:
        raise UsageError(f"--replay must be a positive number of rows, such as 200, not {count}")
    compatibility.require(compatibility.EVALUATION)
    prompts = read_built_in_prompts() if file is None else read_prompts(Path(file))
    if count > len(prompts):
        source = "the built-in set" if file is None else file
        raise UsageError(
            f"--replay {count} needs more prompts than the {len(prompts):,} in {source}. "
            "Lower it, or give more with --replay-prompts FILE"
        )
    generator = ReplayGenerator(
        training_config.model,
        max_tokens=_MAX_REPLAY_TOKENS if file is None else _MAX_CUSTOM_REPLAY_TOKENS,
        trusted=training_config.trust_remote_code,
    )
    with keep_awake(), generator:
        yield ReplayRequest(count=count, prompts=prompts, answer=generator.answer)


def _measure_fit(
    result: checking.CheckResult,
    training_config: LoraTrainingConfig,
    copy_folder: Path | None,
    memory_limit: float | None,
) -> memory_check.FitReport | None:
    """Measure steps on the clean copy, or else on the data. Return None if neither can train."""
    if copy_folder:
        if not result.copy:
            return None
        training_config = training_config.with_changes(data=str(copy_folder), hf_dataset=None)
    elif any(problem.kind == "needs_conversion" for problem in result.report.problems):
        return None
    if result.train_mode not in (None, "sft"):
        raise UsageError(f"--fit supports only mlx-lm training, not {result.train_mode}")
    with keep_awake():
        return memory_check.estimate_fit(training_config, memory_limit)


def _check_encoding(name: str, write_to: PathLike | None) -> None:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise UsageError(
            f"unknown --encoding {name}. Examples: cp1252, mac_roman, shift_jis, gbk"
        ) from None
    if write_to is None:
        raise UsageError("--encoding needs --write DIR, because training reads only Unicode files")


def _require_model_and_data(settings: dict[str, Any]) -> None:
    """Refuse to fall back on mlx-lm's default model and data, which are samples on the Hub."""
    from_file = read_yaml(os.fspath(settings["config"])) if settings.get("config") else {}
    named = {name for source in (settings, from_file) for name, value in source.items() if value}
    if "model" not in named or not named & {"data", "hf_dataset"}:
        raise UsageError("check needs --model and --data, or a --config file that sets them")
