"""All that we assume of how mlx-lm reads and tokenizes its data.

The files in a data folder, by the names that mlx-lm looks for.
"""

import bisect
import contextlib
import copy
import json
import types
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlx_report.analysis.findings.data_problems import DataProblem
from mlx_report.integrations.mlx_lm_lora.rows import ModeRows, is_a_pair
from mlx_report.integrations.patching import import_trainer, patched
from mlx_report.utils.messages import UsageError, describe_error
from mlx_report.utils.metrics import TrainingMode
from mlx_report.utils.text_files import TextDecodeError, TextLines

_DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx", ".txt", ".md")
SPLIT_ALIASES = {
    "train": ("training",),
    "valid": ("val", "validation", "dev", "eval"),
    "test": ("testing",),
}
SPLITS = ("train", "valid", "test")
CONVERTS = "`mlx_report check --write DIR`, with the same flags, converts it"

datasets = import_trainer("mlx_lm.tuner.datasets", "mlx-lm")
utils = import_trainer("mlx_lm.utils", "mlx-lm")
_stock_dataset = datasets.create_dataset


def find_misnamed_files(folder: Path) -> dict[str, DataProblem]:
    """By split: a file that was likely meant for it, where the one that mlx-lm reads is missing."""
    files = sorted(path for path in folder.glob("[!.]*") if path.is_file())
    files = [path for path in files if path.suffix.lower() in _DATA_SUFFIXES]
    files.sort(key=lambda path: _DATA_SUFFIXES.index(path.suffix.lower()))
    found = {}
    for split, others in SPLIT_ALIASES.items():
        meant = (path for path in files if path.name.lower().partition(".")[0] in (split, *others))
        if not (folder / f"{split}.jsonl").exists() and (path := next(meant, None)):
            what = f"mlx-lm does not read this file; did you mean {split}.jsonl?"
            found[split] = DataProblem("misnamed_file", str(path), [], what)
    return found


def load_tokenizer(model: str, *, trust_remote_code: bool) -> Any:
    """As training would have it, with the model's own end tokens. No weights are fetched."""
    config = {"trust_remote_code": trust_remote_code}
    tokenizer = utils.load_tokenizer(model, config)
    with contextlib.suppress(Exception):  # A tokenizer may come with no model.
        ends = utils.load_config(utils._download(model, allow_patterns=["*.json"]))["eos_token_id"]
        for token in ends if isinstance(ends, list) else [ends]:
            tokenizer.eos_token_ids.add(token)
    return tokenizer


class RowFormat:
    """How one of mlx-lm's data sets takes its rows: as text, completions or chats."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    @classmethod
    def from_first_row(cls, row: Any, tokenizer: Any, settings: Mapping[str, Any]) -> "RowFormat":
        """Raises ValueError if mlx-lm would refuse a file that began with this row."""
        if not isinstance(row, dict):
            raise ValueError("it is not a JSON object")
        try:
            return cls(_dataset([row], tokenizer, types.SimpleNamespace(**settings)))
        except ValueError as error:
            raise ValueError(_why_unsupported(row, error)) from error

    def _of(self, row: Any) -> Any:
        """Several Hugging Face data sets can be joined, and each row then says which is its own."""
        joined = isinstance(self._dataset, datasets.ConcatenatedDataset)
        return self._dataset._data[row["_dataset"]] if joined else self._dataset

    def standardize(self, row: Any) -> dict[str, Any]:
        """The row under mlx-lm's default keys. Raises KeyError or TypeError if it lacks its own."""
        if not isinstance(row, Mapping):
            raise TypeError("it is not a JSON object")
        dataset = self._of(row)
        if isinstance(dataset, ModeRows):
            return dataset.standardize(row)
        fields = {name: row[key] for name, key in self.keys(row).items()}
        return fields | ({"tools": row["tools"]} if row.get("tools") else {})

    def keys(self, row: Any) -> dict[str, str]:
        """Map mlx-lm's default keys to those that it reads from this row."""
        dataset = self._of(row)
        names = {"text": "text_key", "messages": "chat_key"}
        names |= {"prompt": "prompt_key", "completion": "completion_key"}
        return {name: getattr(dataset, key) for name, key in names.items() if hasattr(dataset, key)}

    def masks_prompt(self, row: Any) -> bool:
        return bool(getattr(self._of(row), "mask_prompt", False))

    @property
    def training_mode(self) -> TrainingMode:
        return (
            self._dataset.training_mode if isinstance(self._dataset, ModeRows) else None
        ) or "answers"

    def tokenize(self, row: Any) -> tuple[list[int], int]:
        """The row's tokens, and how many of them are masked as the prompt."""
        tokens, masked = self._dataset.process(row)
        return tokens, masked


def _dataset(rows: Any, tokenizer: Any, args: Any) -> Any:
    """mlx-lm's own, unless the rows are for another way of training."""
    of_the_mode = ModeRows(rows, tokenizer, vars(args))
    return of_the_mode if of_the_mode.are_the_modes else _stock_dataset(rows, tokenizer, args)


def _why_unsupported(row: dict[str, Any], error: ValueError) -> str:
    if is_a_pair(row):
        return "it is a pair of answers, for `mlx_report lm-lora --train-mode dpo`"
    if "masking" in str(error):
        return (
            "it is plain text, which mlx-lm cannot mask. Leave out --mask-prompt. If it holds a "
            f"prompt and an answer, {CONVERTS}"
        )
    return (
        f"Unsupported data format: its keys are {', '.join(map(repr, list(row)[:8])) or 'none'}, "
        f"and mlx-lm needs 'messages', 'text', or 'prompt' and 'completion'. {CONVERTS}"
    )


def describe_row_error(error: Exception) -> str:
    """What is wrong with a row, from what reading or tokenizing it raised."""
    if isinstance(error, json.JSONDecodeError):
        if error.doc == "[":
            return f"it opens a JSON array, and mlx-lm needs an object on each line. {CONVERTS}"
        return f"it is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    if isinstance(error, KeyError):
        return f"it has no {error}, which the file's first row has"
    return str(error) if str(error).startswith(("it ", "Unsupported")) else describe_error(error)


@dataclass
class SplitSource:
    """Where a split's rows come from, so that each can be named.

    Attributes:
        numbers: Each row's, unless they simply count from 1.
        rows: mlx-lm's data set, once it has been read.
        unread: The rows of a split on the Hub that was meant for it, and has another name.
        answer_after: What the answers follow in `text` rows, once that has been looked for.
    """

    name: str
    file: TextLines | None = None
    numbers: "array[int]" = field(default_factory=lambda: array("q"))
    unit: str = "line"
    rows: Any = ()
    unread: Any = ()
    answer_after: str | None = None

    def row_number(self, index: int) -> int:
        return self.numbers[index] if self.numbers else index + 1

    def describe_row(self, index: int) -> str:
        return f"{self.name}, {self.unit} {self.row_number(index)}"

    def row_index(self, number: int) -> int:
        return bisect.bisect_left(self.numbers, number) if self.numbers else number - 1


def hub_sources(settings: Mapping[str, Any]) -> dict[str, SplitSource]:
    named = settings.get("hf_dataset") or {"path": settings["data"]}
    paths = " + ".join(each["path"] for each in (named if isinstance(named, list) else [named]))
    return {split: SplitSource(f"{paths} ({split})", unit="row") for split in SPLITS}


def is_local(settings: Mapping[str, Any]) -> bool:
    return not settings.get("hf_dataset") and Path(settings["data"]).exists()


def load_from_hub(settings: Mapping[str, Any], tokenizer: Any) -> dict[str, SplitSource]:
    """Every split of Hugging Face data, even if empty. Raises UsageError if it cannot load."""
    named = settings.get("hf_dataset") or []
    has_test = all("test_split" in each for each in (named if isinstance(named, list) else [named]))
    args = copy.deepcopy(dict(settings)) | {"train": True, "test": bool(named) and has_test}
    sources = hub_sources(settings)
    try:
        with (
            patched(datasets, rprint=lambda *_, **__: None, create_dataset=_dataset),
            _noting_unread(settings, sources),
        ):
            loaded = datasets.load_dataset(types.SimpleNamespace(**args), tokenizer)
    except (KeyError, OSError, ValueError) as error:
        raise UsageError(f"mlx-lm cannot load the data: {describe_error(error)}") from error
    for split, rows in zip(SPLITS, loaded, strict=True):
        sources[split].rows = rows
    return sources


def _noting_unread(
    settings: Mapping[str, Any], sources: dict[str, SplitSource]
) -> contextlib.AbstractContextManager[None]:
    """Of a data set that `--data` names on the Hub, mlx-lm takes only the splits of its names."""
    if settings.get("hf_dataset") or is_local(settings):
        return contextlib.nullcontext()
    hub = import_trainer("datasets", "datasets")
    stock_load = hub.load_dataset

    def load_dataset(*given: Any, **named: Any) -> Any:
        splits = stock_load(*given, **named)
        if "valid" not in splits:
            for name in (name for name in SPLIT_ALIASES["valid"] if name in splits):
                sources["valid"].name = f"{settings['data']} ({name})"
                sources["valid"].unread = splits[name]
        return splits

    return patched(hub, load_dataset=load_dataset)


@contextlib.contextmanager
def reading_carefully(settings: Mapping[str, Any]) -> Iterator[dict[str, SplitSource]]:
    """Within this, mlx-lm reads its files as people save them, and an error names its line.

    Yields each split's source, which is filled in as mlx-lm reads.
    """
    sources, stock_create = hub_sources(settings), datasets.create_dataset
    opened: list[SplitSource] = []

    @contextlib.contextmanager
    def open_lines(path: Any, *_: Any, **__: Any) -> Iterator[Iterator[str]]:
        source = sources[Path(path).stem] = SplitSource(str(path), lines := TextLines(Path(path)))
        opened.append(source)

        def numbered() -> Iterator[str]:
            for number, line in lines:
                source.numbers.append(number)
                yield line

        try:
            yield numbered()
        except TextDecodeError:
            raise
        except (ValueError, RecursionError) as error:
            raise make_row_error(source, len(source.numbers) - 1, error) from error

    def create_dataset(rows: Any, tokenizer: Any, config: Any, *rest: Any, **named: Any) -> Any:
        if opened and not rows:
            return []
        try:
            if opened:
                RowFormat.from_first_row(rows[0], tokenizer, vars(config) | {"train_mode": None})
        except ValueError as error:
            raise make_row_error(opened[-1], 0, error) from error
        dataset = stock_create(rows, tokenizer, config, *rest, **named)
        if opened:
            opened[-1].rows = dataset
        return dataset

    with (
        patched(datasets, open=open_lines, create_dataset=create_dataset),
        _noting_unread(settings, sources),
    ):
        yield sources


def read_file(path: Path, tokenizer: Any, settings: Mapping[str, Any]) -> SplitSource:
    """One split, read as for training. Raises UsageError, naming the line at fault."""
    source, rows = SplitSource(str(path), lines := TextLines(path)), []
    for number, line in lines:
        source.numbers.append(number)
        try:
            rows.append(json.loads(line))
        except (ValueError, RecursionError) as error:
            raise make_row_error(source, len(rows), error) from error
    if rows:
        try:
            unmasked = RowFormat.from_first_row(
                rows[0], tokenizer, {**settings, "mask_prompt": False}
            )
            is_text = "text" in unmasked.standardize(rows[0])  # which has no prompt to mask
            args = types.SimpleNamespace(
                **{**settings, **({"mask_prompt": False} if is_text else {})}
            )
            source.rows = _dataset(rows, tokenizer, args)
        except ValueError as error:
            raise make_row_error(source, 0, error) from error
    return source


def make_row_error(source: SplitSource, index: int, error: Exception) -> UsageError:
    return UsageError(f"{source.describe_row(index)}: {describe_row_error(error)}")


def unwrap_dataset(cached: Any) -> Any:
    """The data set inside the cache that mlx-lm trains from. Reading it caches nothing."""
    return cached._data if isinstance(cached, datasets.CacheDataset) else cached


def watched(cached: Any, source: SplitSource, drawn: list[int]) -> Any:
    """The same data set, which adds each row that it gives to `drawn`, and names one that fails."""
    if not isinstance(cached, datasets.CacheDataset):
        return cached

    class Watched(type(cached)):  # type: ignore[misc]
        def __getitem__(self, index: int) -> Any:
            drawn.append(source.row_number(index))
            try:
                return super().__getitem__(index)
            except Exception as error:
                raise make_row_error(source, index, error) from error

        def itemlen(self, index: int) -> Any:
            try:
                return super().itemlen(index)
            except TypeError as error:
                raise make_row_error(source, index, TypeError("it is not a JSON object")) from error

    twin = copy.copy(cached)
    twin.__class__ = Watched
    return twin
