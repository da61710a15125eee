"""`mlx_report check`: every row of the data as mlx-lm will see it, with no weights loaded."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

from mlx_report.analysis.findings.data_problems import PROBLEM_KINDS, DataProblem, DataReport
from mlx_report.data.chat_template import ChatTemplate
from mlx_report.data.columns import ColumnMapping, Named
from mlx_report.data.conversion.clean_copy import CleanCopy, check_destination, write_clean_copy
from mlx_report.data.conversion.converters import ModeConversion, RowConverter
from mlx_report.data.conversion.documents import TextSplitter
from mlx_report.data.conversion.sources import Split, in_files, on_the_hub, unread_files
from mlx_report.data.inspection import SplitInspector
from mlx_report.data.problems import build_report, check_unread_split, gravest_first
from mlx_report.data.rows import Row
from mlx_report.integrations.mlx_lm import data as mlx_lm_data
from mlx_report.integrations.mlx_lm.data import RowFormat, find_misnamed_files
from mlx_report.integrations.mlx_lm.settings import LoraTrainingConfig
from mlx_report.integrations.mlx_lm.settings_checks import (
    check_numbers,
    check_paths,
    check_sections,
    convert_epochs_to_iters,
    find_schedule_problems,
)
from mlx_report.utils.advice import Action
from mlx_report.utils.formatting import format_names
from mlx_report.utils.messages import UsageError, describe_error

_MIN_DOCUMENT_BATCHES = 10  # so that a tenth of a short document's rows is a batch
_LEAK_KINDS = ("leak", "test_is_validation", "held_out_overlap")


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
        copy_problems: What a check of the written copy has found.
        columns: Those that were converted, if any were.
    """

    report: DataReport
    copy: CleanCopy | None = None
    copy_problems: list[DataProblem] = field(default_factory=list)
    columns: ColumnMapping | None = None
    train_mode: str | None = None


def check_data(settings: LoraTrainingConfig, options: CheckOptions) -> CheckResult:
    """Raises UsageError if the tokenizer or the data cannot be had, or the copy be written."""
    for refuse in (check_numbers, check_paths, check_sections):
        refuse(settings)
    if settings.training_mode is None:
        raise UsageError(
            f"check knows the rows of sft, dpo, orpo and grpo, and not {settings.train_mode}"
        )
    if options.write is not None:
        check_destination(options.write)
    try:
        trusted = settings.trust_remote_code
        tokenizer = mlx_lm_data.load_tokenizer(settings.model, trust_remote_code=trusted)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"cannot load {settings.model}'s tokenizer: {describe_error(error)}"
        ) from error
    return _Check(settings, options, tokenizer).run()


class _Check:
    """One check of one set of data."""

    def __init__(self, settings: LoraTrainingConfig, options: CheckOptions, tokenizer: Any) -> None:
        self._options = options
        self._tokenizer = tokenizer
        self._is_local = mlx_lm_data.is_local(settings.values)
        self._named = Named(
            prompt=options.prompt_columns,
            answer=options.answer_column,
            prompt_feature=settings.prompt_feature,
            completion_feature=settings.completion_feature,
            chat_feature=settings.chat_feature,
            text_feature=settings.text_feature,
        )
        splitter = TextSplitter(tokenizer, settings.max_seq_length)
        self._splits = self._read(settings, splitter)
        self._training = self._splits["train"]
        first = self._training.first
        has_pairs = bool(first) and first[0].keys() >= {"chosen", "rejected"}
        if has_pairs and not (settings.train_mode or options.answer_column):
            settings = settings.with_changes(train_mode="dpo")
        self._settings = settings
        self._values = settings.to_mlx_lm_args()
        kind = RowConverter if settings.training_mode == "answers" else ModeConversion
        masks = bool(settings.mask_prompt)
        self._conversion = kind(self._named, ChatTemplate(tokenizer), splitter, masks=masks)
        self._conversion.learn_from(first, settings.answer_after)
        self._answer_after = self._conversion.answer_after
        if options.write is not None and not self._is_raw():
            records = (record for split in self._splits.values() for _, record in split.records())
            self._conversion.keep_complete_prompts(records)
        self._columns = next(filter(None, map(self._conversion.columns_of, first)), None)

    def _read(self, settings: LoraTrainingConfig, splitter: TextSplitter) -> dict[str, Split]:
        if not self._is_local:
            splits = on_the_hub(settings.to_mlx_lm_args(), self._tokenizer)
            if self._options.write is None:
                return splits
            return {name: split.as_local(self._named) for name, split in splits.items()}

        def split_document(text: str, files: int) -> list[str]:
            if settings.mask_prompt:
                raise UsageError(
                    f"{settings.data} is plain text, with no prompt to mask. Leave out "
                    "--mask-prompt. If it is a table, give --prompt-column and --answer-column"
                )
            min_rows = _MIN_DOCUMENT_BATCHES * settings.batch_size
            return splitter.split_document(text, max(min_rows // files, 1))

        return in_files(Path(settings.data), self._named, self._options.encoding, split_document)

    def run(self) -> CheckResult:
        if self._options.write is not None:
            result = self._write(self._options.write)
        elif self._is_raw():
            result = CheckResult(DataReport({}, [self._needs_conversion()]))
        else:
            result = CheckResult(self._report(self._inspect(self._splits)))
        located = self._locate(result.report)
        return replace(result, report=located, train_mode=self._settings.train_mode)

    def _report(self, inspected: dict[str, SplitInspector]) -> DataReport:
        return build_report(inspected, self._settings.batch_size, self._beside_the_rows())

    def _locate(self, data: DataReport) -> DataReport:
        """Name rows by their own files, where a split has several."""
        problems = data.problems
        for split in self._splits.values():
            problems = [located for problem in problems for located in split.locate(problem)]
        example = data.example and self._training.locate_preview(data.example)
        return replace(data, problems=problems, example=example)

    def _is_raw(self) -> bool:
        """Whether mlx-lm could not begin to read the training rows, though they are records."""
        training = self._training
        if self._named.flags or training.needs_conversion:
            return True
        if not training.files:
            return False
        values = self._values | ({} if self._answer_after else {"mask_prompt": False})
        for record in training.first:
            with contextlib.suppress(ValueError):
                row_format = RowFormat.from_first_row(record, self._tokenizer, values)
                if row_format.training_mode == self._settings.training_mode:
                    return False
        return bool(training.first)

    def _would_change(self) -> bool:
        """Whether any record reads better once it is converted."""
        for split in self._splits.values():
            if split.needs_conversion:
                return True
            row_format = split.row_format
            for _, record in split.records():
                with contextlib.suppress(TypeError, RecursionError):
                    rows = self._conversion.convert(record).rows
                    try:
                        converted = [Row.from_fields(self._unnamed(row)) for row in rows]
                        row_format = row_format or self._format_of(record)
                        if converted != [Row.from_fields(row_format.standardize(record))]:
                            return True
                    except (KeyError, TypeError, ValueError):
                        return True
        return False

    def _unnamed(self, row: dict[str, Any]) -> dict[str, Any]:
        return self._format_of(row).standardize(row)

    def _format_of(self, record: Any) -> RowFormat:
        return RowFormat.from_first_row(record, self._tokenizer, self._values)

    def _inspect(self, splits: dict[str, Split]) -> dict[str, SplitInspector]:
        inspected = {}
        for name, split in splits.items():
            source, row_format = split.source, split.row_format
            source.answer_after = self._answer_after
            inspection = SplitInspector(source, self._tokenizer, self._settings.max_seq_length)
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

    def _write(self, folder: Path) -> CheckResult:
        """Write the copy, name all that it drops or changes, and then check the copy itself."""
        is_raw = self._is_raw()
        if is_raw and self._columns is None:
            raise UsageError(self._needs_conversion().message)
        converts = is_raw or self._would_change()
        splits = self._splits
        if converts:
            splits = {name: split.converted(self._conversion) for name, split in splits.items()}
        inspected = self._inspect(splits)
        if is_raw:
            data = build_report(inspected, 0, list(self._settings.problems))
        elif converts:
            data = self._report(self._inspect(self._splits))
        else:
            data = self._report(inspected)
        notes = self._reading_notes(splits)
        if converts:
            notes += self._metadata_note()
            data = replace(data, answer_after=self._answer_after or None)
        if converts and not is_raw:
            problems = build_report(inspected, 0, []).problems
            notes += [problem for problem in problems if PROBLEM_KINDS[problem.kind].drops_rows]
        lines = {name: split.lines() for name, split in splits.items()}
        batch_size = self._settings.batch_size
        copy = write_clean_copy(folder, inspected, lines, batch_size, shuffles=is_raw)
        problems = _merged(data.problems, notes + (copy.notes if copy else []))
        return CheckResult(
            report=replace(data, problems=_without_copy_advice(problems)),
            copy=copy,
            copy_problems=_without_copy_advice(self._check_copy(folder)) if copy else [],
            columns=self._columns if converts else None,
        )

    def _check_copy(self, folder: Path) -> list[DataProblem]:
        settings = self._settings.with_changes(data=str(folder), hf_dataset=None)
        settings = replace(settings, problems=[])  # They are not the copy's.
        return _Check(settings, CheckOptions(), self._tokenizer).run().report.problems

    def _reading_notes(self, splits: dict[str, Split]) -> list[DataProblem]:
        notes = []
        for split in splits.values():
            notes += split.notes.problems(split.source.name, split.source.unit)
            for file in split.files:
                notes += file.notes.problems(file.name, file.unit)
        data = Path(self._settings.data)
        if self._is_local and data.is_dir():
            notes += unread_files(data, splits.values())
        return notes

    def _metadata_note(self) -> list[DataProblem]:
        metadata = self._conversion.metadata
        if not metadata:
            return []
        what = f"not trained on, and kept as metadata: {format_names(list(metadata))}"
        for key, new_key in metadata.items():
            if new_key != key:
                what += f". {key!r} is now {new_key!r}"
        return [DataProblem("unused_columns", self._training.source.name, [], what)]

    def _beside_the_rows(self) -> list[DataProblem]:
        settings, data = self._settings, Path(self._settings.data)
        problems = list(settings.problems)
        if not self._is_local:
            problems += (
                check_unread_split(self._splits["valid"].source) if "valid" in self._splits else []
            )
        elif data.is_dir():
            problems += find_misnamed_files(data).values()
        elif self._options.write is None:
            problems.append(self._needs_conversion())
        if not self._is_local or (data / "train.jsonl").is_file():
            problems += find_schedule_problems(convert_epochs_to_iters(settings))
        return problems

    def _needs_conversion(self) -> DataProblem:
        name = self._training.source.name
        if self._columns is None:
            return DataProblem("needs_conversion", name, [], self._asking_for_columns())
        what = "mlx-lm reads only a folder of JSON Lines, with chats, completions or text"
        if self._columns.text and self._settings.mask_prompt:
            what = "mlx-lm cannot mask text rows, and these can be written as chats"
        elif self._training.source.file and self._is_raw():
            what = f"mlx-lm cannot read rows of {format_names(list(self._training.first[0]))}"
            if self._training.first[0].keys() >= {"prompt", "answer"}:
                what += ". If they are for rewards, check them with --train-mode grpo"
        folders = ("clean" if number == 1 else f"clean-{number}" for number in count(1))
        folder = next(each for each in folders if not Path(each).exists())
        action = Action.from_arguments("To convert", *self._options.command, "--write", folder)
        return DataProblem("needs_conversion", name, [], what, action=action)

    def _asking_for_columns(self) -> str:
        keys = list(dict.fromkeys(key for record in self._training.first for key in record))
        if not keys:
            return "it has no rows with named fields"
        flags = "--prompt-column and --answer-column"
        what = (
            f"its columns are {format_names(keys)}. Choose among them with {flags}, and --write DIR"
        )
        if any(file.form == "table" for file in self._training.files):
            what += ". If it has no header, give their numbers, from 1"
        return what


def _merged(problems: list[DataProblem], notes: list[DataProblem]) -> list[DataProblem]:
    """Add the notes, without the lines that a problem of the same kind names already."""
    named: dict[tuple[str, str], set[int]] = {}

    def lines_named_like(problem: DataProblem) -> set[int]:
        kind = "leak" if problem.kind in _LEAK_KINDS else problem.kind
        return named.setdefault((kind, problem.file), set())

    for problem in problems:
        lines_named_like(problem).update(problem.lines)
    merged = list(problems)
    for note in notes:
        lines = sorted(set(note.lines) - lines_named_like(note))
        if lines or not note.lines:
            merged.append(replace(note, lines=lines))
    return gravest_first(merged)


def _without_copy_advice(problems: list[DataProblem]) -> list[DataProblem]:
    return [replace(problem, offers_copy=False) for problem in problems]
