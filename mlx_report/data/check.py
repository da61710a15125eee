"""`mlx_report check`: every row of the data as mlx-lm will see it, with no weights loaded."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.messages import UsageError, describe
from ..core.text_files import TextLines
from ..findings.data_report import DataReport
from ..trainers.mlx_lm import data as mlx_lm_data
from ..trainers.mlx_lm.data import SPLITS, RowFormat, Source
from ..trainers.mlx_lm.data_folder import misnamed_files
from ..trainers.mlx_lm.dead_settings import dead_schedule
from ..trainers.mlx_lm.epochs import with_iters
from ..trainers.mlx_lm.refusals import check_numbers, check_paths, check_sections
from ..trainers.mlx_lm.settings import FineTuneSettings
from .cleaning import check_destination, write_clean_copy
from .inspection import Inspection, report


@dataclass(frozen=True)
class CheckResult:
    """`written` has the number of rows in each file of the clean copy, if one was written."""

    report: DataReport
    written: dict[str, int] | None


def check(
    settings: FineTuneSettings, write_to: Path | None = None, encoding: str | None = None
) -> CheckResult:
    """Raises UsageError if the tokenizer or the data cannot be had, or the copy be written.

    `encoding` is that of the files that are not Unicode.
    """
    for refuse in (check_numbers, check_paths, check_sections):
        refuse(settings)
    if write_to is not None:
        check_destination(write_to)
    values, is_local = settings.for_mlx_lm(), mlx_lm_data.is_local(settings.values)
    try:
        trusted = settings.trust_remote_code
        tokenizer = mlx_lm_data.load_tokenizer(settings.model, trust_remote_code=trusted)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load {settings.model}'s tokenizer: {describe(error)}") from error
    data = _Files(values, tokenizer, encoding) if is_local else _Hub(values, tokenizer)
    splits = {
        name: Inspection(source, tokenizer, settings.max_seq_length)
        for name, source in data.sources.items()
    }
    for name, split in splits.items():
        data.inspect(name, split)
    misnamed = list(misnamed_files(Path(settings.data)).values()) if is_local else []
    others = [*misnamed, *settings.problems, *dead_schedule(with_iters(settings))]
    found = report(splits, settings.batch_size, others)
    if write_to is None:
        return CheckResult(found, None)
    return CheckResult(
        found, write_clean_copy(write_to, splits, found, data.lines, settings.batch_size)
    )


class _Files:
    """A folder's splits, read one line at a time."""

    def __init__(self, settings: dict[str, Any], tokenizer: Any, encoding: str | None) -> None:
        self._settings, self._tokenizer = settings, tokenizer
        paths = {name: Path(settings["data"], f"{name}.jsonl") for name in SPLITS}
        for name, misnamed in misnamed_files(Path(settings["data"])).items():
            if misnamed.file.endswith(".jsonl"):  # Taken as what it was meant for.
                paths[name] = Path(misnamed.file)
        self._files = _read_as(encoding, paths)
        self.sources = {name: Source(str(file.path), file) for name, file in self._files.items()}

    def lines(self, split: str) -> Iterator[tuple[int, str]]:
        return iter(self._files[split])

    def inspect(self, split: str, inspection: Inspection) -> None:
        row_format = None
        for number, line in self.lines(split):
            try:
                row = json.loads(line)
                row_format = row_format or RowFormat.decided_by(
                    row, self._tokenizer, self._settings
                )
            except (ValueError, RecursionError) as error:
                inspection.add_unreadable(number, error)
            else:
                inspection.add(number, row, row_format)


def _read_as(encoding: str | None, paths: dict[str, Path]) -> dict[str, TextLines]:
    """A folder can mix encodings, and most of them would read UTF-8 as garbage with no error."""
    files = {name: TextLines(path) for name, path in paths.items() if path.is_file()}
    if encoding is None:
        return files
    meant = [name for name, lines in files.items() if not lines.can_be_decoded()] or list(files)
    return files | {name: TextLines(paths[name], encoding) for name in meant}


class _Hub:
    """The splits of a Hugging Face data set, as mlx-lm chooses them."""

    def __init__(self, settings: dict[str, Any], tokenizer: Any) -> None:
        self._splits: dict[str, Sequence[Any]] = mlx_lm_data.load_from_hub(settings, tokenizer)
        self.sources = {name: mlx_lm_data.hub_sources(settings)[name] for name in self._splits}

    def lines(self, split: str) -> Iterator[tuple[int, str]]:
        """Under mlx-lm's default keys, so that the copy needs no feature names."""
        rows, row_format = self._splits[split], RowFormat(self._splits[split])
        for index in range(len(rows)):
            yield index + 1, json.dumps(row_format.standard(rows[index]), ensure_ascii=False)

    def inspect(self, split: str, inspection: Inspection) -> None:
        rows, row_format = self._splits[split], RowFormat(self._splits[split])
        for index in range(len(rows)):
            inspection.add(index + 1, rows[index], row_format)
