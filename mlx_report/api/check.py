"""`check`: the rows as the model will see them, and whether the run will fit."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_report.analysis.findings.data_problems import DataProblem
from mlx_report.api.results import CommandResult, PathLike
from mlx_report.data import check as checking
from mlx_report.data.conversion.clean_copy import resolve_destination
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


@dataclass(frozen=True, repr=False)
class Checked(CommandResult):
    """`written` has the rows of each split of the copy. `fit` is None unless it was measured."""

    problems: list[DataProblem]
    written: dict[str, int] | None
    fit: memory_check.FitReport | None
    _found: checking.CheckResult
    _settings: LoraTrainingConfig
    _write: Path | None

    @property
    def ok(self) -> bool:
        """Whether nothing would harm training, any copy was written, and it fits."""
        is_written = self._write is None or self.written is not None
        problems = [*self.problems, *self._found.copy_problems]
        return (
            is_written
            and not any(problem.harms for problem in problems)
            and (self.fit is None or self.fit.fits)
        )

    def show(self) -> None:
        found, settings = self._found, self._settings
        view.show_check(found, settings.max_seq_length)
        if found.copy is not None:
            view.show_copy(str(self._write), found, is_masked=bool(settings.mask_prompt))
        if self.fit:
            fit_view.show_fit(self.fit)

    def as_json(self) -> dict[str, Any]:
        return view.as_json(self._found) | {"fit": self.fit and fit_view.as_json(self.fit)}


def check(
    *,
    write: PathLike | None = None,
    prompt_column: str | Sequence[str] = (),
    answer_column: str | None = None,
    encoding: str | None = None,
    train_mode: str | None = None,
    fit: bool = False,
    memory_limit: float | None = None,
    **settings: Any,
) -> Checked:
    """Check data as `mlx_report check` does. `settings` are those of `fine_tune`.

    Raises:
        UsageError: A setting, the tokenizer or the data cannot be used.
    """
    _require_model_and_data(settings)
    if encoding is not None:
        _check_encoding(encoding, write)
    if memory_limit is not None and not (fit and 0 < memory_limit < math.inf):
        raise UsageError("--memory-limit takes a number of GB above 0, and needs --fit")
    training_config = config_from_keywords(settings | {"train": True, "test": False})
    training_config = (
        training_config.with_changes(train_mode=train_mode) if train_mode else training_config
    )
    columns = [prompt_column] if isinstance(prompt_column, str) else list(prompt_column)
    named = {"prompt_column": columns, "answer_column": answer_column, "train_mode": train_mode}
    command = ["mlx_report", "check", *to_cli_args(settings | named)]
    options = checking.CheckOptions(
        write=resolve_destination(Path(write)) if write else None,
        encoding=encoding,
        prompt_columns=columns,
        answer_column=answer_column,
        command=Masker(settings).mask_command(command),
    )
    found, measured = checking.check_data(training_config, options), None
    can_train = (
        found.copy if write else all(p.kind != "needs_conversion" for p in found.report.problems)
    )
    if fit and can_train:
        if found.train_mode not in (None, "sft"):
            raise UsageError(f"--fit measures mlx-lm's steps, and not those of {found.train_mode}")
        trained = (
            training_config.with_changes(data=str(options.write), hf_dataset=None)
            if write
            else training_config
        )
        with keep_awake():
            measured = memory_check.estimate_fit(trained, memory_limit)
    written = found.copy.written if found.copy else None
    return Checked(found.report.problems, written, measured, found, training_config, options.write)


def _check_encoding(name: str, write_to: PathLike | None) -> None:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise UsageError(
            f"--encoding {name} is unknown. Some names are cp1252, mac_roman, shift_jis and gbk"
        ) from None
    if write_to is None:
        raise UsageError("--encoding needs --write DIR, since training reads only Unicode files")


def _require_model_and_data(given: dict[str, Any]) -> None:
    """mlx-lm's defaults for both are on the Hub, and are nobody's own."""
    from_file = read_yaml(os.fspath(given["config"])) if given.get("config") else {}
    named = {name for source in (given, from_file) for name, value in source.items() if value}
    if "model" not in named or not named & {"data", "hf_dataset"}:
        raise UsageError("check needs --model and --data, or a --config that names them")
