"""`mlx_report check`: every row of the data as mlx-lm will see it, with no weights loaded."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from ..core.advice import Action
from ..core.formatting import places, without_middle
from ..core.messages import UsageError, describe
from ..findings.data_report import DataReport, Problem
from ..trainers.lm_lora_rows import is_a_pair
from ..trainers.mlx_lm import data as mlx_lm_data
from ..trainers.mlx_lm.data import RowFormat
from ..trainers.mlx_lm.data_folder import misnamed_files
from ..trainers.mlx_lm.dead_settings import dead_schedule
from ..trainers.mlx_lm.epochs import with_iters
from ..trainers.mlx_lm.refusals import check_numbers, check_paths, check_sections
from ..trainers.mlx_lm.settings import LoraRecipe
from .cleaning import Copy, check_destination, write_clean_copy
from .columns import Columns, Named
from .converting import Conversion, ForAMode
from .inspection import Inspection
from .problems import report, unread_split
from .rows import Row
from .sources import Split, in_files, on_the_hub
from .template import Template

_COLUMNS_LISTED = 30


@dataclass(frozen=True, kw_only=True)
class CheckOptions:
    """The flags that `check` has beside the launcher's.

    Attributes:
        encoding: That of the files that are not Unicode.
        command: The words of this check, for advice that adds to them.
    """

    write: Path | None = None
    encoding: str | None = None
    prompt_columns: Sequence[str] = ()
    answer_column: str | None = None
    command: Sequence[str] = ()


@dataclass(frozen=True)
class CheckResult:
    """What was found of the rows as they are or, if mlx-lm cannot read those, as converted.

    Attributes:
        unmended: The kinds of problem that the copy has too.
        columns: Those that were converted, if any were.
    """

    report: DataReport
    copy: Copy | None = None
    unmended: frozenset[str] = frozenset()
    columns: Columns | None = None
    train_mode: str | None = None


def check(settings: LoraRecipe, options: CheckOptions) -> CheckResult:
    """Raises UsageError if the tokenizer or the data cannot be had, or the copy be written."""
    for refuse in (check_numbers, check_paths, check_sections):
        refuse(settings)
    if settings.goal is None:
        raise UsageError(
            f"check knows the rows of sft, dpo, orpo and grpo, and not {settings.train_mode}"
        )
    if options.write is not None:
        check_destination(options.write)
    try:
        trusted = settings.trust_remote_code
        tokenizer = mlx_lm_data.load_tokenizer(settings.model, trust_remote_code=trusted)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load {settings.model}'s tokenizer: {describe(error)}") from error
    return _Check(settings, options, tokenizer).run()


class _Check:
    """One check of one set of data."""

    def __init__(self, settings: LoraRecipe, options: CheckOptions, tokenizer: Any) -> None:
        self._settings, self._options, self._tokenizer = settings, options, tokenizer
        self._values = settings.for_mlx_lm()
        self._is_local = mlx_lm_data.is_local(settings.values)
        features = settings.prompt_feature, settings.completion_feature, settings.chat_feature
        named = Named(
            options.prompt_columns, options.answer_column, *features, settings.text_feature
        )
        if self._is_local:
            self._splits = in_files(Path(settings.data), named, options.encoding)
        else:
            self._splits = on_the_hub(self._values, tokenizer)
        template, self._training = Template(tokenizer), self._splits["train"]
        if not (settings.train_mode or named.flags) and any(
            map(is_a_pair, self._training.first[:1])
        ):
            settings = self._settings = settings.changed(train_mode="dpo")
        self._values = settings.for_mlx_lm()
        kind = Conversion if settings.goal == "answers" else ForAMode
        self._conversion = kind(named, template, masks=bool(settings.mask_prompt))
        self._conversion.learn_from(self._training.first, settings.answer_after)
        self._answer_after = self._conversion.answer_after
        found = map(self._conversion.columns_of, self._training.first)
        self._columns = next(filter(None, found), None)
        self._is_named = bool(named.flags)

    def run(self) -> CheckResult:
        return replace(self._run(), train_mode=self._settings.train_mode)

    def _run(self) -> CheckResult:
        write, is_raw = self._options.write, self._is_raw()
        if is_raw and write is None:
            return CheckResult(DataReport({}, [self._needs_conversion()]))
        if is_raw and self._columns is None:
            raise UsageError(self._needs_conversion().message)
        if is_raw:
            return self._write(self._converted(), None)
        inspected = self._inspect(self._splits)
        found = report(inspected, self._settings.batch_size, self._beside_the_rows())
        if write is None:
            return CheckResult(found)
        if self._would_change():
            return self._write(self._converted(), found)
        return self._write(self._splits, found, inspected)

    def _is_raw(self) -> bool:
        """Whether mlx-lm could not begin to read the training rows, though they are records."""
        training = self._training
        if self._is_named or (training.file and training.file.form != "lines"):
            return True
        values = self._values | ({} if self._answer_after else {"mask_prompt": False})
        for record in training.first if training.file else ():
            with contextlib.suppress(ValueError):
                RowFormat.decided_by(record, self._tokenizer, values)
                return False
        return bool(training.file and training.first)

    def _would_change(self) -> bool:
        """Whether any record reads better once it is converted."""
        for split in self._splits.values():
            if split.file and split.file.form != "lines":
                return True
            row_format = split.row_format
            for _, record in split.records():
                with contextlib.suppress(TypeError, RecursionError):
                    converted = [
                        Row.of(self._unnamed(row)) for row in self._conversion.rows(record)
                    ]
                    try:
                        row_format = row_format or self._format_of(record)
                        if converted != [Row.of(row_format.standard(record))]:
                            return True
                    except (KeyError, TypeError, ValueError):
                        return True
        return False

    def _unnamed(self, row: dict[str, Any]) -> dict[str, Any]:
        return self._format_of(row).standard(row)

    def _format_of(self, record: Any) -> RowFormat:
        return RowFormat.decided_by(record, self._tokenizer, self._values)

    def _converted(self) -> dict[str, Split]:
        self._conversion.unused.clear()
        return {name: split.converted(self._conversion) for name, split in self._splits.items()}

    def _inspect(self, splits: dict[str, Split]) -> dict[str, Inspection]:
        inspected = {}
        for name, split in splits.items():
            source, row_format = split.source, split.row_format
            source.answer_after = self._answer_after
            inspection = Inspection(source, self._tokenizer, self._settings.max_seq_length)
            for index, (number, record) in enumerate(split.records()):
                source.numbers.append(number)
                try:
                    if isinstance(record, Exception):
                        raise record
                    row_format = row_format or self._format_of(record)
                except (TypeError, ValueError, RecursionError) as error:
                    inspection.add_unreadable(index, error)
                else:
                    inspection.add(index, record, row_format)
            inspected[name] = inspection
        return inspected

    def _write(
        self,
        splits: dict[str, Split],
        original: DataReport | None,
        inspected: dict[str, Inspection] | None = None,
    ) -> CheckResult:
        assert self._options.write is not None
        columns, batch_size = None, self._settings.batch_size
        if inspected is None:
            inspected, columns = self._inspect(splits), self._columns
        found = report(inspected, 0, self._unused() if columns else [])
        lines = {name: split.lines() for name, split in splits.items()}
        copy = write_clean_copy(
            self._options.write, inspected, lines, batch_size, shuffles=original is None
        )
        unused = [each for each in found.problems if each.kind == "unused_columns"]
        shown = replace(found, problems=[*found.problems, *self._settings.problems])
        if original:
            shown = replace(original, problems=original.problems + unused)
        unmended = {each.kind for each in found.problems if each.survives_a_copy}
        return CheckResult(shown, copy, frozenset(unmended), columns)

    def _unused(self) -> list[Problem]:
        problems = []
        if unused := list(self._conversion.unused):
            what = f"the copy leaves out {_listed(unused)}"
            problems.append(Problem("unused_columns", self._training.source.name, [], what))
        for file in (split.file for split in self._splits.values()):
            if file and file.table and file.table.above:
                what = f"the copy leaves out {places('line', file.table.above)}, above the header"
                problems.append(Problem("title", file.name, [], what))
        return problems

    def _beside_the_rows(self) -> list[Problem]:
        settings, data = self._settings, Path(self._settings.data)
        problems = list(settings.problems)
        if not self._is_local:
            problems += (
                unread_split(self._splits["valid"].source) if "valid" in self._splits else []
            )
        elif data.is_dir():
            problems += misnamed_files(data).values()
        elif self._options.write is None:
            problems.append(self._needs_conversion())
        if not self._is_local or (data / "train.jsonl").is_file():
            problems += dead_schedule(with_iters(settings))
        return problems

    def _needs_conversion(self) -> Problem:
        name, file = self._training.source.name, self._training.file
        if self._columns is None:
            return Problem("needs_conversion", name, [], self._asking_for_columns())
        what = "mlx-lm reads only a folder of JSON Lines, with chats, completions or text"
        if self._columns.text and self._settings.mask_prompt:
            what = "mlx-lm cannot mask text rows, and these can be written as chats"
        elif file and file.form == "lines" and self._is_raw():
            what = f"mlx-lm cannot read rows of {_listed(list(self._training.first[0]))}"
            if self._training.first[0].keys() >= {"prompt", "answer"}:
                what += ". If they are for rewards, check them with --train-mode grpo"
        folders = ("clean" if number == 1 else f"clean-{number}" for number in count(1))
        folder = next(each for each in folders if not Path(each).exists())
        action = Action.of("To convert", *self._options.command, "--write", folder)
        return Problem("needs_conversion", name, [], what, action=action)

    def _asking_for_columns(self) -> str:
        keys = list(dict.fromkeys(key for record in self._training.first for key in record))
        if not keys:
            return "it has no rows with named fields"
        flags = "--prompt-column and --answer-column"
        what = f"its columns are {_listed(keys)}. Choose among them with {flags}, and --write DIR"
        if self._training.file and self._training.file.table:
            what += ". If it has no header, give their numbers, from 1"
        return what


def _listed(names: list[str]) -> str:
    shown = ", ".join(repr(without_middle(name, 40)) for name in names[:_COLUMNS_LISTED])
    return shown + (
        f" and {len(names) - _COLUMNS_LISTED:,} more" if names[_COLUMNS_LISTED:] else ""
    )
