"""The splits that `check` was pointed to, as they are stored or as they would be converted."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from mlx_report.analysis.findings.data_problems import DataProblem, RowPreview
from mlx_report.data.answer_separators import SAMPLE
from mlx_report.data.columns import Named, with_metadata
from mlx_report.data.conversion.converters import RowConverter
from mlx_report.data.conversion.data_file import BINARY_SUFFIXES, DOCUMENT_SUFFIXES, DataFile
from mlx_report.data.conversion.notes import Notes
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

Records = Iterator[tuple[int, Any]]  # each with its number; one that cannot be read is its error

# In a split of several files, a record's number is its line plus this much for each earlier file.
_FILE_STRIDE = 2**32
_SHARD = re.compile(r"([a-z]+)-\d+-of-\d+(?:-\w+)?(\.\w+)")


@dataclass
class Split:
    """Records that can be iterated more than once.

    Attributes:
        files: Where the records are, unless they come from the Hub.
        row_format: Set if mlx-lm has already decided on it.
        notes: What converting the records has changed.
    """

    source: SplitSource
    records: Callable[[], Records]
    files: list[DataFile] = field(default_factory=list)
    row_format: RowFormat | None = None
    notes: Notes = field(default_factory=Notes)
    first: list[Any] = field(init=False)

    def __post_init__(self) -> None:
        first = (record for _, record in islice(self.records(), SAMPLE))
        self.first = [record for record in first if isinstance(record, dict)]

    @property
    def needs_conversion(self) -> bool:
        """Whether it is stored as anything but one file of JSON Lines."""
        return len(self.files) > 1 or any(file.form != "lines" for file in self.files)

    def lines(self) -> Iterable[str]:
        """Give each record as JSON. A file of JSON Lines keeps its own text."""
        if self.source.file is not None:
            return (line for _, line in self.source.file)
        return (as_line(record) for _, record in self.records())

    def converted(self, conversion: RowConverter) -> "Split":
        notes = Notes()

        def rows() -> Records:
            for number, record in self.records():
                if isinstance(record, Exception):
                    yield number, record
                    continue
                try:
                    converted = conversion.convert(record)
                except (TypeError, RecursionError) as error:
                    yield number, error
                    continue
                for change in converted.changes:
                    notes.add(change.kind, number, what=change.what)
                for row in converted.rows:
                    yield number, row

        source = SplitSource(self.source.name, unit=self.source.unit)
        return Split(source=source, records=rows, files=self.files, notes=notes)

    def as_local(self, named: Named) -> "Split":
        """Give rows from the Hub the keys that mlx-lm reads in a local file."""
        row_format = self.row_format
        if row_format is None or row_format.training_mode != "answers":
            return self

        def rows() -> Records:
            for number, record in self.records():
                keys = row_format.keys(record)
                row = {named.feature(name): record.get(key) for name, key in keys.items()}
                if "tools" in record:
                    row["tools"] = record["tools"]
                used = {*keys.values(), "tools", "_dataset"}
                others = {key: value for key, value in record.items() if key not in used}
                yield number, with_metadata(row, others, named.trainer_keys.__contains__)

        source = SplitSource(self.source.name, unit=self.source.unit, unread=self.source.unread)
        return Split(source=source, records=rows)

    def locate(self, problem: DataProblem) -> list[DataProblem]:
        """Turn a problem of a split with several files into one for each file."""
        if len(self.files) < 2 or problem.file != self.source.name or not problem.lines:
            return [problem]
        located = []
        for index, numbers in groupby(problem.lines, lambda number: number // _FILE_STRIDE):
            lines = [number % _FILE_STRIDE for number in numbers]
            located.append(replace(problem, file=self.files[index].name, lines=lines))
        return located

    def locate_preview(self, preview: RowPreview) -> RowPreview:
        if len(self.files) < 2:
            return preview
        index, line = divmod(preview.line, _FILE_STRIDE)
        return replace(preview, file=self.files[index].name, line=line)


def as_line(row: Any) -> str:
    """A lone surrogate fits only into an escape."""
    line = json.dumps(row, ensure_ascii=False, default=str)
    return line.encode(errors="backslashreplace").decode()


def in_files(
    data: Path, named: Named, encoding: str | None, split_document: Callable[[str, int], list[str]]
) -> dict[str, Split]:
    """Read a folder, or one file of training rows.

    Args:
        split_document: Makes rows of a document's text, given the number of files in its split.

    Raises:
        UsageError: There is no training file.
    """
    paths = {"train": [data]} if data.is_file() else _paths_in(data)
    if "train" not in paths:
        raise UsageError(
            f"--data {data} has no train.jsonl, train.json, train.csv, train.parquet or "
            "train.xlsx. It also takes one file, or a folder with only .txt and .md files"
        )
    texts = _read_as(encoding, [path for split in paths.values() for path in split])
    splits = {}
    for name, split_paths in paths.items():

        def rows_of(text: str, count: int = len(split_paths)) -> list[str]:
            return split_document(text, count)

        files = [DataFile(texts[path], named, rows_of) for path in split_paths]
        splits[name] = _split_of(files, f"{data} ({name})")
    return splits


def _split_of(files: list[DataFile], name: str) -> Split:
    def records() -> Records:
        for index, file in enumerate(files):
            for number, record in file:
                yield index * _FILE_STRIDE + number, record

    first = files[0]
    source = SplitSource(name, unit=first.unit)
    if len(files) == 1:
        source.name = first.name
        source.file = first.lines if first.form == "lines" else None
    return Split(source=source, records=records, files=files)


def _paths_in(folder: Path) -> dict[str, list[Path]]:
    """Find each split's file or shards. A folder with only documents is all training text."""
    misnamed = find_misnamed_files(folder)
    paths = {}
    for name in SPLITS:
        path = Path(misnamed[name].file) if name in misnamed else folder / f"{name}.jsonl"
        files = [path] if path.is_file() else _shards(folder, name)
        if files:
            paths[name] = files
    if paths:
        return paths
    files = _visible_files(folder)
    documents = [path for path in files if path.suffix.lower() in DOCUMENT_SUFFIXES]
    # A README beside tables is no training text.
    data_suffixes = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", *BINARY_SUFFIXES)
    if documents and not any(path.suffix.lower() in data_suffixes for path in files):
        return {"train": documents}
    return {}


def _shards(folder: Path, split: str) -> list[Path]:
    """Find the files that are named as on the Hub, such as train-00000-of-00002.parquet."""
    shards: dict[tuple[str, ...], list[Path]] = {}
    for path in sorted(folder.iterdir()):
        match = _SHARD.fullmatch(path.name)
        if match and match[1] in (split, *SPLIT_ALIASES[split]):
            shards.setdefault(match.groups(), []).append(path)
    return next(iter(shards.values()), [])


def _visible_files(folder: Path) -> list[Path]:
    files = []
    for path in sorted(folder.glob("[!.]*")):
        if path.is_file():
            files.append(path)
        elif path.is_dir() and not path.is_symlink():
            files += _visible_files(path)
    return files


def unread_files(data: Path, splits: Iterable[Split]) -> list[DataProblem]:
    """Name what a data folder holds besides the files that were read."""
    read = {file.lines.path for split in splits for file in split.files}
    entered = {parent for path in read for parent in path.parents}

    def unread_in(folder: Path) -> Iterator[Path]:
        for path in sorted(folder.glob("[!.]*")):
            if path in entered:
                yield from unread_in(path)
            elif path not in read and (path.is_file() or any(path.glob("[!.]*"))):
                yield path

    what = "not read, so the copy has nothing from it"
    return [DataProblem("unread_file", str(path), [], what) for path in unread_in(data)]


def _read_as(encoding: str | None, paths: list[Path]) -> dict[Path, TextLines]:
    """A folder can mix encodings, and most of them would read UTF-8 as garbage with no error."""
    files = {path: TextLines(path) for path in paths}
    if encoding is None:
        return files
    texts = [path for path in paths if path.suffix.lower() not in BINARY_SUFFIXES]
    meant = [path for path in texts if not files[path].can_be_decoded()] or texts
    return files | {path: TextLines(path, encoding) for path in meant}


def on_the_hub(settings: dict[str, Any], tokenizer: Any) -> dict[str, Split]:
    """As mlx-lm chooses them, and a validation split that it would pass over."""
    sources = mlx_lm_data.load_from_hub(settings, tokenizer)
    return {
        name: _on_the_hub(
            source, RowFormat(source.rows if len(source.rows) else sources["train"].rows)
        )
        for name, source in sources.items()
        if len(source.rows) or len(source.unread)
    }


def _on_the_hub(source: SplitSource, row_format: RowFormat) -> Split:
    rows = source.rows if len(source.rows) else source.unread

    def records() -> Records:
        return ((index + 1, rows[index]) for index in range(len(rows)))

    return Split(source, records, row_format=row_format)
