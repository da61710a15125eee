"""Load the splits that `check` inspects, from local files or from the Hub."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from mlx_report.analysis.findings.data_problems import DataProblem, RowPreview
from mlx_report.data.answer_separators import NUM_SAMPLED_ROWS
from mlx_report.data.columns import ColumnOptions, add_metadata
from mlx_report.data.conversion.converters import RowConverter
from mlx_report.data.conversion.data_file import BINARY_SUFFIXES, DOCUMENT_SUFFIXES, DataFile
from mlx_report.data.conversion.notes import ConversionNotes
from mlx_report.data.problems import make_file_problem
from mlx_report.data.rows import is_replayed
from mlx_report.integrations.mlx_lm import data as mlx_lm_data
from mlx_report.integrations.mlx_lm.data import (
    SPLIT_ALIASES,
    SPLITS,
    RowFormat,
    SplitSource,
    find_misnamed_files,
)
from mlx_report.utils.messages import UsageError
from mlx_report.utils.text_files import TextLines

Records = Iterator[tuple[int, Any]]  # a number and a record, or the error from reading it

# In a split of several files, a record's number is its line plus this much for each earlier file.
_FILE_STRIDE = 2**32
_SHARD = re.compile(r"([a-z]+)-\d+-of-\d+(?:-\w+)?(\.\w+)")


@dataclass
class SplitRecords:
    """The records of one split, which can be iterated more than once.

    Attributes:
        records: Returns a new iterator over the records.
        files: Where the records are, unless they come from the Hub.
        row_format: Set if mlx-lm has already decided on it.
        notes: What converting the records has changed.
        first_records: The readable records at the start, from which formats are detected.
            Replayed records are skipped.
    """

    source: SplitSource
    records: Callable[[], Records]
    files: list[DataFile] = field(default_factory=list)
    row_format: RowFormat | None = None
    notes: ConversionNotes = field(default_factory=ConversionNotes)
    first_records: list[Any] = field(init=False)

    def __post_init__(self) -> None:
        task_records = (record for _, record in self.records() if not is_replayed(record))
        first = islice(task_records, NUM_SAMPLED_ROWS)
        self.first_records = [record for record in first if isinstance(record, dict)]

    @property
    def needs_conversion(self) -> bool:
        """Whether it is stored as anything but one file of JSON Lines."""
        return len(self.files) > 1 or any(file.format != "lines" for file in self.files)

    def json_lines(self) -> Iterable[str]:
        """Return each record as a line of JSON. A file of JSON Lines keeps its own text."""
        if self.source.file is not None:
            return (line for _, line in self.source.file)
        return (to_json_line(record) for _, record in self.records())

    def convert(self, converter: RowConverter) -> "SplitRecords":
        """Return a split that converts these records as they are read."""
        notes = ConversionNotes()

        def rows() -> Records:
            for number, record in self.records():
                if isinstance(record, Exception):
                    yield number, record
                    continue
                try:
                    converted = converter.convert(record)
                except (TypeError, RecursionError) as error:
                    yield number, error
                    continue
                for change in converted.changes:
                    notes.add(change.kind, number, description=change.description)
                for row in converted.rows:
                    yield number, row

        source = SplitSource(self.source.name, unit=self.source.unit)
        return SplitRecords(source=source, records=rows, files=self.files, notes=notes)

    def with_local_keys(self, column_options: ColumnOptions) -> "SplitRecords":
        """Return a split whose Hub rows have the keys that mlx-lm reads in a local file."""
        row_format = self.row_format
        if row_format is None or row_format.training_mode != "answers":
            return self

        def rows() -> Records:
            for number, record in self.records():
                keys = row_format.keys(record)
                row = {column_options.get_key(name): record.get(key) for name, key in keys.items()}
                if "tools" in record:
                    row["tools"] = record["tools"]
                used_keys = {*keys.values(), "tools", "_dataset"}
                others = {key: value for key, value in record.items() if key not in used_keys}
                yield (
                    number,
                    add_metadata(row, others, lambda key: key in column_options.trainer_keys),
                )

        source = SplitSource(self.source.name, unit=self.source.unit, unread=self.source.unread)
        return SplitRecords(source=source, records=rows)

    def locate(self, problem: DataProblem) -> list[DataProblem]:
        """Turn a problem of a split with several files into one for each file."""
        if len(self.files) < 2 or problem.file != self.source.name or not problem.lines:
            return [problem]
        problems = []
        for index, numbers in groupby(problem.lines, lambda number: number // _FILE_STRIDE):
            lines = [number % _FILE_STRIDE for number in numbers]
            problems.append(replace(problem, file=self.files[index].name, lines=lines))
        return problems

    def locate_preview(self, preview: RowPreview) -> RowPreview:
        """Return the preview with its real file and line, if the split has several files."""
        if len(self.files) < 2:
            return preview
        index, line = divmod(preview.line, _FILE_STRIDE)
        return replace(preview, file=self.files[index].name, line=line)


def to_json_line(row: Any) -> str:
    """Serialize a row as JSON, escaping any lone surrogate, which UTF-8 cannot hold."""
    line = json.dumps(row, ensure_ascii=False, default=str)
    return line.encode(errors="backslashreplace").decode()


def read_local_splits(
    data: Path,
    column_options: ColumnOptions,
    encoding: str | None,
    split_document: Callable[[str, int], list[str]],
) -> dict[str, SplitRecords]:
    """Read a folder, or one file of training rows.

    Args:
        split_document: Makes rows of a document's text, given the number of files in its split.

    Raises:
        UsageError: There is no training file.
    """
    paths = {"train": [data]} if data.is_file() else _find_split_files(data)
    if "train" not in paths:
        raise UsageError(
            f"--data {data} has no train.jsonl, train.json, train.csv, train.parquet or "
            "train.xlsx. You can also pass a single file, or a folder with only .txt and .md files"
        )
    texts = _open_with_encoding(encoding, [path for split in paths.values() for path in split])
    splits = {}
    for name, split_paths in paths.items():

        def split_into_rows(text: str, count: int = len(split_paths)) -> list[str]:
            return split_document(text, count)

        files = [DataFile(texts[path], column_options, split_into_rows) for path in split_paths]
        splits[name] = _join_files(files, f"{data} ({name})")
    return splits


def _join_files(files: list[DataFile], name: str) -> SplitRecords:
    """Chain files into one split. A single file keeps its own name."""

    def records() -> Records:
        for index, file in enumerate(files):
            for number, record in file:
                yield index * _FILE_STRIDE + number, record

    first = files[0]
    source = SplitSource(name, unit=first.unit)
    if len(files) == 1:
        source.name = first.name
        source.file = first.lines if first.format == "lines" else None
    return SplitRecords(source=source, records=records, files=files)


def _find_split_files(folder: Path) -> dict[str, list[Path]]:
    """Find each split's file or shards. A folder with only documents is all training text."""
    misnamed = find_misnamed_files(folder)
    paths = {}
    for name in SPLITS:
        path = Path(misnamed[name].file) if name in misnamed else folder / f"{name}.jsonl"
        files = [path] if path.is_file() else _find_shards(folder, name)
        if files:
            paths[name] = files
    if paths:
        return paths
    files = _walk_visible_files(folder)
    documents = [path for path in files if path.suffix.lower() in DOCUMENT_SUFFIXES]
    # A README beside tables is not training text.
    data_suffixes = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", *BINARY_SUFFIXES)
    if documents and not any(path.suffix.lower() in data_suffixes for path in files):
        return {"train": documents}
    return {}


def _find_shards(folder: Path, split: str) -> list[Path]:
    """Return the first set of shards with Hub names, such as train-00000-of-00002.parquet."""
    shards: dict[tuple[str, ...], list[Path]] = {}
    for path in sorted(folder.iterdir()):
        match = _SHARD.fullmatch(path.name)
        if match and match[1] in (split, *SPLIT_ALIASES[split]):
            shards.setdefault(match.groups(), []).append(path)
    return next(iter(shards.values()), [])


def _walk_visible_files(folder: Path) -> list[Path]:
    files = []
    for path in sorted(folder.glob("[!.]*")):
        if path.is_file():
            files.append(path)
        elif path.is_dir() and not path.is_symlink():
            files += _walk_visible_files(path)
    return files


def find_unread_files(data: Path, splits: Iterable[SplitRecords]) -> list[DataProblem]:
    """Report the files and folders in a data folder that were not read."""
    read_paths = {file.lines.path for split in splits for file in split.files}
    read_folders = {parent for path in read_paths for parent in path.parents}

    def find_unread(folder: Path) -> Iterator[Path]:
        for path in sorted(folder.glob("[!.]*")):
            if path in read_folders:
                yield from find_unread(path)
            elif path not in read_paths and (path.is_file() or any(path.glob("[!.]*"))):
                yield path

    description = "not read, so it is not included in the copy"
    return [make_file_problem("unread_file", str(path), description) for path in find_unread(data)]


def _open_with_encoding(encoding: str | None, paths: list[Path]) -> dict[Path, TextLines]:
    """Open the files, using `encoding` for those that are not Unicode, or for all if all are.

    A folder can mix encodings, and most encodings would read UTF-8 as garbage with no error.
    """
    files = {path: TextLines(path) for path in paths}
    if encoding is None:
        return files
    texts = [path for path in paths if path.suffix.lower() not in BINARY_SUFFIXES]
    to_decode = [path for path in texts if not files[path].can_be_decoded()] or texts
    return files | {path: TextLines(path, encoding) for path in to_decode}


def read_hub_splits(settings: dict[str, Any], tokenizer: Any) -> dict[str, SplitRecords]:
    """Load the Hub splits that mlx-lm would use, and a validation split that it would skip."""
    sources = mlx_lm_data.load_from_hub(settings, tokenizer)
    splits = {}
    for name, source in sources.items():
        if len(source.rows):
            splits[name] = _wrap_hub_split(source, source.rows, RowFormat(source.rows))
        elif len(source.unread):
            splits[name] = _wrap_hub_split(source, source.unread, RowFormat(sources["train"].rows))
    return splits


def _wrap_hub_split(source: SplitSource, rows: Any, row_format: RowFormat) -> SplitRecords:
    def records() -> Records:
        return ((index + 1, rows[index]) for index in range(len(rows)))

    return SplitRecords(source=source, records=records, row_format=row_format)
