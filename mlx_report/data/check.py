"""`mlx_report check`: inspect every row as mlx-lm will see it, without loading weights."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from mlx_report.analysis.findings.data_problems import PROBLEM_KINDS, DataProblem, DataReport
from mlx_report.data.chat_template import ChatTemplate
from mlx_report.data.columns import ColumnMapping, ColumnOptions, find_missing_columns
from mlx_report.data.conversion.clean_copy import CleanCopy, check_destination, write_clean_copy
from mlx_report.data.conversion.converters import PreferenceRewardConverter, RowConverter
from mlx_report.data.conversion.documents import TextSplitter
from mlx_report.data.conversion.sources import (
    SplitRecords,
    find_unread_files,
    read_hub_splits,
    read_local_splits,
    to_json_line,
)
from mlx_report.data.facts import has_single_facts
from mlx_report.data.inspection import SplitInspector
from mlx_report.data.problems import (
    build_report,
    check_unread_split,
    make_file_problem,
    sort_by_severity,
)
from mlx_report.data.replay import ReplayCounts, ReplayRequest, make_replayed_rows
from mlx_report.data.rows import Row, is_replayed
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
    """The flags that `check` takes in addition to the training settings.

    Attributes:
        write: The folder for a clean copy of the data.
        encoding: The encoding of the files that are not Unicode.
        hold_out: Whether the copy gets validation and test sets.
        replay: The base model's own answers to add to the copy's training rows.
        command: The arguments of this check, for advice that repeats it with more flags.
    """

    write: Path | None = None
    encoding: str | None = None
    prompt_columns: Sequence[str] = ()
    answer_column: str | None = None
    hold_out: bool = True
    replay: ReplayRequest | None = None
    command: Sequence[str] = ()


@dataclass(frozen=True)
class CheckResult:
    """The result of a check.

    Attributes:
        report: Describes the rows as they are or, if mlx-lm cannot read those, as converted.
        copy: The clean copy, if one was written.
        copy_problems: The problems that a check of the copy found.
        columns: The columns that were converted, if any were.
        train_mode: The mode that the rows were checked for, which may have been inferred.
        replay: What became of the prompts of `--replay`.
        train_on_all: The command that writes a copy with nothing held out. It is set only if
            held-out rows seem to be facts that no other row teaches.
    """

    report: DataReport
    copy: CleanCopy | None = None
    copy_problems: list[DataProblem] = field(default_factory=list)
    columns: ColumnMapping | None = None
    train_mode: str | None = None
    replay: ReplayCounts | None = None
    train_on_all: Action | None = None


def check_data(settings: LoraTrainingConfig, options: CheckOptions) -> CheckResult:
    """Check the data that the settings name, and write a clean copy if the options ask for one.

    Raises:
        UsageError: The tokenizer or the data cannot be loaded, or the copy cannot be written.
    """
    for validate in (check_numbers, check_paths, check_sections):
        validate(settings)
    if settings.training_mode is None:
        raise UsageError(
            f"check supports the training modes sft, dpo, orpo and grpo, not {settings.train_mode}"
        )
    if options.write is not None:
        check_destination(options.write)
    try:
        tokenizer = mlx_lm_data.load_tokenizer(
            settings.model, trust_remote_code=settings.trust_remote_code
        )
    except (OSError, ValueError) as error:
        raise UsageError(
            f"cannot load {settings.model}'s tokenizer: {describe_error(error)}"
        ) from error
    return _DataChecker(settings, options, tokenizer).run()


class _DataChecker:
    """Reads a data set, converts it if necessary, and reports on it."""

    def __init__(self, settings: LoraTrainingConfig, options: CheckOptions, tokenizer: Any) -> None:
        self._options = options
        self._tokenizer = tokenizer
        self._is_local = mlx_lm_data.is_local(settings.values)
        self._column_options = ColumnOptions(
            prompt=options.prompt_columns,
            answer=options.answer_column,
            prompt_feature=settings.prompt_feature,
            completion_feature=settings.completion_feature,
            chat_feature=settings.chat_feature,
            text_feature=settings.text_feature,
        )
        splitter = TextSplitter(tokenizer, settings.max_seq_length)
        self._splits = self._read_splits(settings, splitter)
        self._training = self._splits["train"]

        first_records = self._training.first_records
        has_pairs = bool(first_records) and first_records[0].keys() >= {"chosen", "rejected"}
        if has_pairs and not (settings.train_mode or options.answer_column):
            settings = settings.with_changes(train_mode="dpo")
        self._settings = settings
        self._mlx_lm_args = settings.to_mlx_lm_args()

        is_supervised = settings.training_mode == "answers"
        if options.replay and not is_supervised:
            raise UsageError(
                f"--replay adds rows with one answer, which {settings.train_mode} cannot train on"
            )
        converter_class = RowConverter if is_supervised else PreferenceRewardConverter
        self._converter = converter_class(
            self._column_options,
            ChatTemplate(tokenizer),
            splitter,
            mask_prompt=bool(settings.mask_prompt),
        )
        self._converter.detect_text_rows(first_records, settings.answer_after)
        self._answer_after = self._converter.answer_after
        if options.write is not None and not self._requires_conversion():
            records = (record for split in self._splits.values() for _, record in split.records())
            self._converter.keep_complete_prompts(records)
        mappings = map(self._converter.find_columns, first_records)
        self._columns = next((mapping for mapping in mappings if mapping), None)

    def _read_splits(
        self, settings: LoraTrainingConfig, splitter: TextSplitter
    ) -> dict[str, SplitRecords]:
        """Load the splits from the Hub or from local files."""
        if not self._is_local:
            splits = read_hub_splits(settings.to_mlx_lm_args(), self._tokenizer)
            if self._options.write is None:
                return splits
            return {
                name: split.with_local_keys(self._column_options) for name, split in splits.items()
            }

        def split_document(text: str, num_files: int) -> list[str]:
            if settings.mask_prompt:
                raise UsageError(
                    f"{settings.data} is plain text, with no prompt to mask. Remove "
                    "--mask-prompt. If it is a table, pass --prompt-column and --answer-column"
                )
            min_rows = _MIN_DOCUMENT_BATCHES * settings.batch_size
            return splitter.split_document(text, max(min_rows // num_files, 1))

        return read_local_splits(
            Path(settings.data), self._column_options, self._options.encoding, split_document
        )

    def run(self) -> CheckResult:
        """Run the check, and write the copy if one was asked for."""
        if self._options.write is not None:
            result = self._write_copy(self._options.write)
        elif self._requires_conversion():
            result = CheckResult(DataReport({}, [self._describe_needed_conversion()]))
        else:
            inspectors = self._inspect(self._splits)
            result = CheckResult(self._build_report(inspectors))
            if any(split.rows for name, split in inspectors.items() if name != "train"):
                action = self._suggest_training_on_all(self._training, inspectors)
                result = replace(result, train_on_all=action)
        located = self._locate_rows(result.report)
        return replace(result, report=located, train_mode=self._settings.train_mode)

    def _build_report(self, inspectors: dict[str, SplitInspector]) -> DataReport:
        return build_report(inspectors, self._settings.batch_size, self._check_settings_and_files())

    def _locate_rows(self, data: DataReport) -> DataReport:
        """Point each problem at the right file and line, where a split has several files."""
        problems = data.problems
        for split in self._splits.values():
            problems = [located for problem in problems for located in split.locate(problem)]
        example = self._training.locate_preview(data.example) if data.example else None
        return replace(data, problems=problems, example=example)

    def _requires_conversion(self) -> bool:
        """Return whether the training records must be converted before mlx-lm can read any."""
        training = self._training
        if self._column_options.flag_columns or training.needs_conversion:
            return True
        if not training.files:
            return False
        args = dict(self._mlx_lm_args)
        if not self._answer_after:
            args["mask_prompt"] = False
        for record in training.first_records:
            with contextlib.suppress(ValueError):
                row_format = RowFormat.from_first_row(record, self._tokenizer, args)
                if row_format.training_mode == self._settings.training_mode:
                    return False
        return bool(training.first_records)

    def _conversion_changes_rows(self) -> bool:
        """Return whether converting would change what mlx-lm trains on, for any record."""
        for split in self._splits.values():
            if split.needs_conversion:
                return True
            row_format = split.row_format
            for _, record in split.records():
                if is_replayed(record):
                    continue
                with contextlib.suppress(TypeError, RecursionError):
                    rows = self._converter.convert(record).rows
                    try:
                        converted = [self._parse_row(row) for row in rows]
                        row_format = row_format or self._detect_format(record)
                        if converted != [Row.from_fields(row_format.standardize(record))]:
                            return True
                    except (KeyError, TypeError, ValueError):
                        return True
        return False

    def _parse_row(self, record: dict[str, Any]) -> Row:
        return Row.from_fields(self._detect_format(record).standardize(record))

    def _detect_format(self, record: Any) -> RowFormat:
        return RowFormat.from_first_row(record, self._tokenizer, self._mlx_lm_args)

    def _inspect(self, splits: dict[str, SplitRecords]) -> dict[str, SplitInspector]:
        """Inspect every record. The first readable one of a split decides on its format."""
        inspectors = {}
        for name, split in splits.items():
            source = split.source
            row_format = split.row_format
            source.answer_after = self._answer_after
            inspector = SplitInspector(source, self._tokenizer, self._settings.max_seq_length)
            for index, (number, record) in enumerate(split.records()):
                source.numbers.append(number)
                try:
                    if isinstance(record, Exception):
                        raise record
                    row_format = row_format or self._detect_format(record)
                except (TypeError, ValueError, RecursionError) as error:
                    inspector.add_unreadable(index, error)
                else:
                    inspector.add(index, record, row_format)
            inspectors[name] = inspector
        return inspectors

    def _write_copy(self, folder: Path) -> CheckResult:
        """Write the copy, report all that it drops or changes, and then check the copy itself."""
        requires_conversion = self._requires_conversion()
        if requires_conversion and self._columns is None:
            raise UsageError(self._describe_needed_conversion().message)
        should_convert = (
            requires_conversion or self._conversion_changes_rows() or self._would_mix_formats()
        )
        splits = self._splits
        if should_convert:
            splits = {name: split.convert(self._converter) for name, split in splits.items()}
        inspectors = self._inspect(splits)

        # The report is about the original rows, unless mlx-lm cannot read those.
        if requires_conversion:
            report = build_report(inspectors, 0, list(self._settings.problems))
        elif should_convert:
            report = self._build_report(self._inspect(self._splits))
        else:
            report = self._build_report(inspectors)
        notes = self._collect_reading_notes(splits)
        if should_convert:
            notes += self._describe_metadata()
            report = replace(report, answer_after=self._answer_after or None)
        if should_convert and not requires_conversion:
            problems = build_report(inspectors, 0, []).problems
            notes += [problem for problem in problems if PROBLEM_KINDS[problem.kind].drops_rows]

        lines = {name: split.json_lines() for name, split in splits.items()}
        replayed_rows, replay_counts = self._replay(splits["train"], inspectors)
        copy = write_clean_copy(
            folder,
            inspectors,
            lines,
            self._settings.batch_size,
            shuffle=requires_conversion,
            hold_out=self._options.hold_out,
            replayed_lines=[to_json_line(row) for row in replayed_rows],
        )
        copy_problems = []
        train_on_all = None
        if copy:
            if len(copy.written) > 1:
                train_on_all = self._suggest_training_on_all(splits["train"], inspectors)
            notes += copy.notes
            copy_problems = self._check_copy(folder)
        problems = _merge_notes(report.problems, notes)
        return CheckResult(
            report=replace(report, problems=_remove_copy_advice(problems)),
            copy=copy,
            copy_problems=_remove_copy_advice(copy_problems),
            columns=self._columns if should_convert else None,
            replay=replay_counts if copy else None,
            train_on_all=train_on_all,
        )

    def _iter_first_rows(self, split: SplitRecords) -> Iterator[tuple[dict[str, str], Row]]:
        """Yield the keys that mlx-lm reads, and the row, of a split's first usable records."""
        for record in split.first_records:
            with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
                row_format = split.row_format or self._detect_format(record)
                row = Row.from_fields(row_format.standardize(record), self._answer_after)
                yield row_format.keys(record), row

    def _find_row_keys(self, split: SplitRecords) -> dict[str, str]:
        """Map mlx-lm's default keys to those of a split's format, which its first row decides."""
        return next((keys for keys, _ in self._iter_first_rows(split)), {})

    def _would_mix_formats(self) -> bool:
        """Return whether held-out rows of another format would join the training file."""
        if self._options.hold_out:
            return False
        formats = {tuple(self._find_row_keys(split)) for split in self._splits.values()}
        return len(formats - {()}) > 1

    def _replay(
        self, training: SplitRecords, inspectors: dict[str, SplitInspector]
    ) -> tuple[list[dict[str, Any]], ReplayCounts | None]:
        """Make the rows that `--replay` asks for, unless there are no rows to add them to."""
        request = self._options.replay
        if request is None or not len(inspectors["train"].identities()):
            return [], None
        keys = self._find_row_keys(training)
        if not keys:
            raise UsageError(f"--replay needs a usable row at the start of {training.source.name}")
        return make_replayed_rows(request, inspectors, keys, ChatTemplate(self._tokenizer))

    def _suggest_training_on_all(
        self, training: SplitRecords, inspectors: dict[str, SplitInspector]
    ) -> Action | None:
        """Return the command that holds nothing out, if the rows seem to be one fact each."""
        if self._settings.training_mode != "answers":
            return None
        sample = [row for _, row in self._iter_first_rows(training)]
        table = np.concatenate([split.identities() for split in inspectors.values()])
        if not has_single_facts(sample, table):
            return None
        flags = ["--no-hold-out", "--write", _find_unused_folder_name("all-rows")]
        return Action.from_arguments("To train on all rows", *self._options.command, *flags)

    def _check_copy(self, folder: Path) -> list[DataProblem]:
        settings = self._settings.with_changes(data=str(folder), hf_dataset=None)
        settings = replace(settings, problems=[])  # Those of the settings are already reported.
        return _DataChecker(settings, CheckOptions(), self._tokenizer).run().report.problems

    def _collect_reading_notes(self, splits: dict[str, SplitRecords]) -> list[DataProblem]:
        """Collect what reading and converting skipped or changed, and the files not read."""
        notes = []
        for split in splits.values():
            notes += split.notes.to_problems(split.source.name, split.source.unit)
            for file in split.files:
                notes += file.notes.to_problems(file.name, file.unit)
        data = Path(self._settings.data)
        if self._is_local and data.is_dir():
            notes += find_unread_files(data, splits.values())
        return notes

    def _describe_metadata(self) -> list[DataProblem]:
        """Report the columns that the copy keeps but that are not trained on."""
        metadata = self._converter.metadata
        if not metadata:
            return []
        description = f"not used in training, and kept as metadata: {format_names(list(metadata))}"
        for key, new_key in metadata.items():
            if new_key != key:
                description += f". {key!r} is now {new_key!r}"
        return [make_file_problem("unused_columns", self._training.source.name, description)]

    def _check_settings_and_files(self) -> list[DataProblem]:
        """Find the problems that are not in any row: settings, and files that mlx-lm skips."""
        data = Path(self._settings.data)
        problems = list(self._settings.problems)
        if not self._is_local:
            if "valid" in self._splits:
                problems += check_unread_split(self._splits["valid"].source)
        elif data.is_dir():
            problems += find_misnamed_files(data).values()
        elif self._options.write is None:
            problems.append(self._describe_needed_conversion())
        if not self._is_local or (data / "train.jsonl").is_file():
            problems += find_schedule_problems(convert_epochs_to_iters(self._settings))
        return problems

    def _describe_needed_conversion(self) -> DataProblem:
        """Say why mlx-lm cannot read the data, with a command that converts it if one is known."""
        name = self._training.source.name
        if self._columns is None:
            return make_file_problem("needs_conversion", name, self._ask_for_columns())
        description = "mlx-lm reads only a folder of JSON Lines, with chats, completions or text"
        if self._columns.text and self._settings.mask_prompt:
            description = (
                "mlx-lm cannot mask the prompt in text rows, but these rows can be converted to "
                "chats"
            )
        elif self._training.source.file and self._requires_conversion():
            keys = self._training.first_records[0].keys()
            description = f"mlx-lm cannot read rows with the keys {format_names(list(keys))}"
            if keys >= {"prompt", "answer"}:
                description += (
                    ". If they are for training with rewards, check them with --train-mode grpo"
                )
        folder = _find_unused_folder_name("clean")
        action = Action.from_arguments("To convert", *self._options.command, "--write", folder)
        return DataProblem(
            kind="needs_conversion", file=name, lines=[], description=description, action=action
        )

    def _ask_for_columns(self) -> str:
        """Return a message that lists the columns and says how to choose among them."""
        keys = list(dict.fromkeys(key for record in self._training.first_records for key in record))
        if not keys:
            return "it has no rows, or only rows without named fields"
        is_table = any(file.format == "table" for file in self._training.files)
        if is_table and len(keys) == 1 and self._column_options.flag_columns:
            return (
                "it has only one column. Separate the prompt from the answer with a tab, a comma, "
                "a semicolon or |"
            )
        description = f"its columns are {format_names(keys)}"
        missing = find_missing_columns(keys, self._column_options)
        if missing:
            description = f"it has no column {' or '.join(map(repr, missing))}; {description}"
        description += ". Select columns with --prompt-column and --answer-column"
        if self._options.write is None:
            description += ", and add --write DIR"
        if is_table:
            description += ". If it has no header, pass column numbers, starting from 1"
        return description


def _find_unused_folder_name(stem: str) -> str:
    name = stem
    number = 1
    while Path(name).exists():
        number += 1
        name = f"{stem}-{number}"
    return name


def _merge_notes(problems: list[DataProblem], notes: list[DataProblem]) -> list[DataProblem]:
    """Add the notes to the problems, without lines that a problem of the same kind reports."""
    reported: dict[tuple[str, str], set[int]] = {}

    def get_reported_lines(problem: DataProblem) -> set[int]:
        kind = "leak" if problem.kind in _LEAK_KINDS else problem.kind
        return reported.setdefault((kind, problem.file), set())

    for problem in problems:
        get_reported_lines(problem).update(problem.lines)
    merged = list(problems)
    for note in notes:
        lines = sorted(set(note.lines) - get_reported_lines(note))
        if lines or not note.lines:
            merged.append(replace(note, lines=lines))
    return sort_by_severity(merged)


def _remove_copy_advice(problems: list[DataProblem]) -> list[DataProblem]:
    """Keep the problems' advice from suggesting `--write`, which has just been used."""
    return [replace(problem, offers_copy=False) for problem in problems]
