"""The splits that `check` was pointed to, as they are stored or as they would be converted."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from ..core.messages import UsageError
from ..core.text_files import TextLines
from ..trainers.mlx_lm import data as mlx_lm_data
from ..trainers.mlx_lm.data import SPLITS, RowFormat, Source
from ..trainers.mlx_lm.data_folder import misnamed_files
from .columns import Named
from .converting import Conversion
from .records import DataFile
from .separators import SAMPLE

Records = Iterator[tuple[int, Any]]  # each with its number; one that cannot be read is its error


@dataclass
class Split:
    """Records that can be gone through again.

    Attributes:
        file: If they are in one.
        row_format: If mlx-lm has already decided on it.
    """

    source: Source
    records: Callable[[], Records]
    file: DataFile | None = None
    row_format: RowFormat | None = None
    first: list[Any] = field(init=False)

    def __post_init__(self) -> None:
        first = (record for _, record in islice(self.records(), SAMPLE))
        self.first = [record for record in first if isinstance(record, dict)]

    def lines(self) -> Iterable[str]:
        """Each record as JSON: a file's own line, or else under mlx-lm's default keys."""
        if self.file is not None:
            return (line for _, line in self.file.lines)
        return (as_line(self._standard(record)) for _, record in self.records())

    def _standard(self, record: Any) -> Any:
        with contextlib.suppress(KeyError, TypeError):
            return self.row_format.standard(record) if self.row_format else record
        return None

    def converted(self, conversion: Conversion) -> "Split":
        def rows() -> Records:
            for number, record in self.records():
                made: list[Any]
                try:
                    made = [record] if isinstance(record, Exception) else conversion.rows(record)
                except (TypeError, RecursionError) as error:
                    made = [error]
                yield from ((number, row) for row in made)

        return Split(Source(self.source.name, unit=self.source.unit), rows)


def as_line(row: Any) -> str:
    """A lone surrogate fits only into an escape."""
    line = json.dumps(row, ensure_ascii=False, default=str)
    return line.encode(errors="backslashreplace").decode()


def in_files(data: Path, named: Named, encoding: str | None) -> dict[str, Split]:
    """One file is all training rows. Raises UsageError if there are none."""
    paths = {"train": data} if data.is_file() else _paths_in(data)
    if "train" not in paths:
        raise UsageError(
            f"--data {data} has no train.jsonl, train.json or train.csv. It also takes one file"
        )
    splits = {}
    for name, lines in _read_as(encoding, paths).items():
        file = DataFile(lines, named)
        source = Source(file.name, lines if file.form == "lines" else None, unit=file.unit)
        splits[name] = Split(source, file.__iter__, file)
    return splits


def _paths_in(folder: Path) -> dict[str, Path]:
    paths = {name: folder / f"{name}.jsonl" for name in SPLITS}
    paths |= {name: Path(each.file) for name, each in misnamed_files(folder).items()}
    return {name: path for name, path in paths.items() if path.is_file()}


def _read_as(encoding: str | None, paths: dict[str, Path]) -> dict[str, TextLines]:
    """A folder can mix encodings, and most of them would read UTF-8 as garbage with no error."""
    files = {name: TextLines(path) for name, path in paths.items()}
    if encoding is None:
        return files
    meant = [name for name, lines in files.items() if not lines.can_be_decoded()] or list(files)
    return files | {name: TextLines(paths[name], encoding) for name in meant}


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


def _on_the_hub(source: Source, row_format: RowFormat) -> Split:
    rows = source.rows if len(source.rows) else source.unread

    def records() -> Records:
        return ((index + 1, rows[index]) for index in range(len(rows)))

    return Split(source, records, row_format=row_format)
