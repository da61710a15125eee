"""Read and tokenize data as mlx-lm does, with errors that name the file and line at fault."""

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
from mlx_report.integrations.mlx_lm_lora.rows import LmLoraDataset, is_preference_pair
from mlx_report.integrations.patching import import_trainer, patched
from mlx_report.utils.messages import UsageError, describe_error
from mlx_report.utils.metrics import TrainingMode
from mlx_report.utils.text_files import TextDecodeError, TextLines

_DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx", ".txt", ".md")
# For each default key of a row, the attribute in which a dataset keeps the key that it reads.
_KEY_ATTRIBUTES = {
    "text": "text_key",
    "messages": "chat_key",
    "prompt": "prompt_key",
    "completion": "completion_key",
}
SPLIT_ALIASES = {
    "train": ("training",),
    "valid": ("val", "validation", "dev", "eval"),
    "test": ("testing",),
}
SPLITS = ("train", "valid", "test")
CONVERSION_HINT = "convert it with `mlx_report check --write DIR` and the same flags"

datasets = import_trainer("mlx_lm.tuner.datasets", "mlx-lm")
utils = import_trainer("mlx_lm.utils", "mlx-lm")
# If it is missing, `compatibility.require` reports that before it is called.
_original_create_dataset: Any = getattr(datasets, "create_dataset", None)


def find_misnamed_files(folder: Path) -> dict[str, DataProblem]:
    """Return a warning for each split whose file is missing, but seems to have another name."""
    files = sorted(path for path in folder.glob("[!.]*") if path.is_file())
    files = [path for path in files if path.suffix.lower() in _DATA_SUFFIXES]
    files.sort(key=lambda path: _DATA_SUFFIXES.index(path.suffix.lower()))
    problems = {}
    for split, aliases in SPLIT_ALIASES.items():
        stems = (split, *aliases)
        candidates = [path for path in files if path.name.lower().partition(".")[0] in stems]
        if candidates and not (folder / f"{split}.jsonl").exists():
            message = f"mlx-lm does not read this file; did you mean {split}.jsonl?"
            problems[split] = DataProblem(
                kind="misnamed_file", file=str(candidates[0]), lines=[], description=message
            )
    return problems


def load_tokenizer(model: str, *, trust_remote_code: bool) -> Any:
    """Load a model's tokenizer and end tokens as training would, without fetching its weights."""
    tokenizer = utils.load_tokenizer(model, {"trust_remote_code": trust_remote_code})
    with contextlib.suppress(Exception):  # A tokenizer may come without a model.
        config = utils.load_config(utils._download(model, allow_patterns=["*.json"]))
        eos_token_ids = config["eos_token_id"]
        if not isinstance(eos_token_ids, list):
            eos_token_ids = [eos_token_ids]
        for token in eos_token_ids:
            tokenizer.eos_token_ids.add(token)
    return tokenizer


class RowFormat:
    """Interprets rows as one of mlx-lm's datasets does: as text, completions or chats."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    @classmethod
    def from_first_row(cls, row: Any, tokenizer: Any, settings: Mapping[str, Any]) -> "RowFormat":
        """Return the format that mlx-lm would choose for a file that begins with this row.

        Raises:
            ValueError: mlx-lm would reject such a file.
        """
        if not isinstance(row, dict):
            raise ValueError("it is not a JSON object")
        try:
            return cls(_create_dataset([row], tokenizer, types.SimpleNamespace(**settings)))
        except ValueError as error:
            raise ValueError(_describe_unsupported_row(row, error)) from error

    def _get_dataset(self, row: Any) -> Any:
        """Return the row's own dataset, which varies if Hugging Face datasets are joined."""
        if isinstance(self._dataset, datasets.ConcatenatedDataset):
            return self._dataset._data[row["_dataset"]]
        return self._dataset

    def standardize(self, row: Any) -> dict[str, Any]:
        """Return the row's fields under mlx-lm's default keys.

        Raises:
            KeyError: The row lacks a key of this format.
            TypeError: The row is not a mapping.
        """
        if not isinstance(row, Mapping):
            raise TypeError("it is not a JSON object")
        dataset = self._get_dataset(row)
        if isinstance(dataset, LmLoraDataset):
            return dataset.standardize(row)
        fields = {name: row[key] for name, key in self.keys(row).items()}
        if row.get("tools"):
            fields["tools"] = row["tools"]
        return fields

    def keys(self, row: Any) -> dict[str, str]:
        """Map mlx-lm's default keys to those that it reads from this row."""
        dataset = self._get_dataset(row)
        return {
            key: getattr(dataset, attribute)
            for key, attribute in _KEY_ATTRIBUTES.items()
            if hasattr(dataset, attribute)
        }

    def masks_prompt(self, row: Any) -> bool:
        """Return whether the row's prompt is excluded from the loss."""
        return bool(getattr(self._get_dataset(row), "mask_prompt", False))

    @property
    def training_mode(self) -> TrainingMode:
        """What the rows are for: learning answers, preference pairs or rewards."""
        if isinstance(self._dataset, LmLoraDataset):
            return self._dataset.training_mode or "answers"
        return "answers"

    def tokenize(self, row: Any) -> tuple[list[int], int]:
        """Return the row's tokens, and how many of them are masked as the prompt."""
        tokens, masked = self._dataset.process(row)
        return tokens, masked


def _create_dataset(rows: Any, tokenizer: Any, args: Any) -> Any:
    """Create mlx-lm's dataset for the rows, or ours if they are for pair or reward training."""
    dataset = LmLoraDataset(rows, tokenizer, vars(args))
    if dataset.matches_training_mode:
        return dataset
    return _original_create_dataset(rows, tokenizer, args)


def _describe_unsupported_row(row: dict[str, Any], error: ValueError) -> str:
    """Explain why mlx-lm rejected a file's first row, and what to do about it."""
    if is_preference_pair(row):
        return "it is a preference pair, which needs `mlx_report lm-lora --train-mode dpo`"
    if "masking" in str(error):
        return (
            "it is plain text, which mlx-lm cannot mask. Remove --mask-prompt. If it contains a "
            f"prompt and an answer, {CONVERSION_HINT}"
        )
    keys = ", ".join(map(repr, list(row)[:8])) or "none"
    return (
        f"Unsupported data format: its keys are {keys}, but mlx-lm needs 'messages', 'text', or "
        f"'prompt' and 'completion'. To fix this, {CONVERSION_HINT}"
    )


def describe_row_error(error: Exception) -> str:
    """Explain what is wrong with a row, given the error from reading or tokenizing it."""
    if isinstance(error, json.JSONDecodeError):
        if error.doc == "[":
            return (
                "it starts a JSON array, but mlx-lm needs one object per line. To fix this, "
                f"{CONVERSION_HINT}"
            )
        return f"it is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    if isinstance(error, KeyError):
        return f"it has no {error}, which the file's first row has"
    if str(error).startswith(("it ", "Unsupported")):  # It is already one of our explanations.
        return str(error)
    return describe_error(error)


@dataclass
class SplitSource:
    """A split's rows and where they come from, so that a message can point to any row.

    Attributes:
        name: The file or the Hub dataset, as messages call it.
        numbers: Each row's line or row number. Empty if they simply count from 1.
        unit: What the numbers count: "line" or "row".
        rows: mlx-lm's dataset, once it has been read.
        unread: The rows of a Hub split that mlx-lm ignores because it has another name, such as
            "validation" for "valid".
        answer_after: The separator before the answer in `text` rows. None until it is looked for.
    """

    name: str
    file: TextLines | None = None
    numbers: "array[int]" = field(default_factory=lambda: array("q"))
    unit: str = "line"
    rows: Any = ()
    unread: Any = ()
    answer_after: str | None = None

    def row_number(self, index: int) -> int:
        """Return the line or row number of the row at `index`."""
        return self.numbers[index] if self.numbers else index + 1

    def describe_row(self, index: int) -> str:
        """Return the location of the row at `index`, such as "train.jsonl, line 3"."""
        return f"{self.name}, {self.unit} {self.row_number(index)}"

    def row_index(self, number: int) -> int:
        """Return the index of the row that has this line or row number."""
        return bisect.bisect_left(self.numbers, number) if self.numbers else number - 1


def _list_hf_datasets(settings: Mapping[str, Any]) -> list[Any]:
    """Return the `hf_dataset` setting as a list, since it can hold one dataset or several."""
    configs = settings.get("hf_dataset") or []
    return configs if isinstance(configs, list) else [configs]


def _make_hub_sources(settings: Mapping[str, Any]) -> dict[str, SplitSource]:
    """Return an empty source for each split, named after the Hugging Face datasets."""
    paths = [config["path"] for config in _list_hf_datasets(settings)] or [settings["data"]]
    name = " + ".join(paths)
    return {split: SplitSource(f"{name} ({split})", unit="row") for split in SPLITS}


def is_local(settings: Mapping[str, Any]) -> bool:
    """Return whether the data is on disk, and not a Hugging Face dataset."""
    return not settings.get("hf_dataset") and Path(settings["data"]).exists()


def load_from_hub(settings: Mapping[str, Any], tokenizer: Any) -> dict[str, SplitSource]:
    """Load Hugging Face data as mlx-lm does, and return every split, even an empty one.

    Raises:
        UsageError: The data cannot be loaded.
    """
    configs = _list_hf_datasets(settings)
    has_test = bool(configs) and all("test_split" in config for config in configs)
    args = copy.deepcopy(dict(settings)) | {"train": True, "test": has_test}
    sources = _make_hub_sources(settings)
    try:
        with (
            patched(datasets, rprint=lambda *_, **__: None, create_dataset=_create_dataset),
            _record_unread_split(settings, sources),
        ):
            loaded = datasets.load_dataset(types.SimpleNamespace(**args), tokenizer)
    except (KeyError, OSError, ValueError) as error:
        raise UsageError(f"mlx-lm cannot load the data: {describe_error(error)}") from error
    for split, rows in zip(SPLITS, loaded, strict=True):
        sources[split].rows = rows
    return sources


def _record_unread_split(
    settings: Mapping[str, Any], sources: dict[str, SplitSource]
) -> contextlib.AbstractContextManager[None]:
    """Patch `datasets.load_dataset` to record a validation split that mlx-lm will ignore.

    If `--data` names a dataset on the Hub, mlx-lm reads only "train", "valid" and "test".
    """
    if settings.get("hf_dataset") or is_local(settings):
        return contextlib.nullcontext()
    hf_datasets = import_trainer("datasets", "datasets")
    original_load = hf_datasets.load_dataset

    def load_dataset(*args: Any, **kwargs: Any) -> Any:
        splits = original_load(*args, **kwargs)
        if "valid" not in splits:
            for name in SPLIT_ALIASES["valid"]:
                if name in splits:
                    sources["valid"].name = f"{settings['data']} ({name})"
                    sources["valid"].unread = splits[name]
        return splits

    return patched(hf_datasets, load_dataset=load_dataset)


@contextlib.contextmanager
def patch_data_loading(settings: Mapping[str, Any]) -> Iterator[dict[str, SplitSource]]:
    """Make mlx-lm accept any Unicode encoding and blank lines, and name the line in any error.

    Yields:
        Each split's source, which is filled in as mlx-lm reads.
    """
    sources = _make_hub_sources(settings)
    original_create = datasets.create_dataset
    current_source: SplitSource | None = None  # that of the file that was opened last

    @contextlib.contextmanager
    def open_lines(path: Any, *_: Any, **__: Any) -> Iterator[Iterator[str]]:
        nonlocal current_source
        lines = TextLines(Path(path))
        source = SplitSource(str(path), lines)
        sources[Path(path).stem] = source
        current_source = source
        try:
            yield _record_line_numbers(lines, source)
        except TextDecodeError:
            raise
        except (ValueError, RecursionError) as error:
            raise make_row_error(source, len(source.numbers) - 1, error) from error

    def create_dataset(rows: Any, tokenizer: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        if current_source is None:
            return original_create(rows, tokenizer, config, *args, **kwargs)
        if not rows:
            return []
        try:
            RowFormat.from_first_row(rows[0], tokenizer, vars(config) | {"train_mode": None})
        except ValueError as error:
            raise make_row_error(current_source, 0, error) from error
        current_source.rows = original_create(rows, tokenizer, config, *args, **kwargs)
        return current_source.rows

    with (
        patched(datasets, open=open_lines, create_dataset=create_dataset),
        _record_unread_split(settings, sources),
    ):
        yield sources


def _record_line_numbers(lines: TextLines, source: SplitSource) -> Iterator[str]:
    """Yield the text of each line, after appending its number to `source.numbers`."""
    for number, line in lines:
        source.numbers.append(number)
        yield line


def read_file(path: Path, tokenizer: Any, settings: Mapping[str, Any]) -> SplitSource:
    """Read one JSONL split as training would.

    Raises:
        UsageError: A row cannot be read. The message names its line.
    """
    lines = TextLines(path)
    source = SplitSource(str(path), lines)
    rows = []
    for line in _record_line_numbers(lines, source):
        try:
            rows.append(json.loads(line))
        except (ValueError, RecursionError) as error:
            raise make_row_error(source, len(rows), error) from error
    if not rows:
        return source
    unmasked_settings = {**settings, "mask_prompt": False}
    try:
        row_format = RowFormat.from_first_row(rows[0], tokenizer, unmasked_settings)
        if "text" in row_format.standardize(rows[0]):  # Plain text has no prompt to mask.
            settings = unmasked_settings
        source.rows = _create_dataset(rows, tokenizer, types.SimpleNamespace(**settings))
    except ValueError as error:
        raise make_row_error(source, 0, error) from error
    return source


def make_row_error(source: SplitSource, index: int, error: Exception) -> UsageError:
    """Return a UsageError that says where a bad row is, and what is wrong with it."""
    return UsageError(f"{source.describe_row(index)}: {describe_row_error(error)}")


def unwrap_dataset(dataset: Any) -> Any:
    """Return the dataset inside mlx-lm's `CacheDataset`, so that reading it caches nothing."""
    return dataset._data if isinstance(dataset, datasets.CacheDataset) else dataset


def track_row_access(dataset: Any, source: SplitSource, row_numbers: list[int]) -> Any:
    """Return a view of the dataset that appends the number of each row read to `row_numbers`.

    If a row cannot be read, the view raises a UsageError that names it.
    """
    if not isinstance(dataset, datasets.CacheDataset):
        return dataset

    class TrackedDataset(type(dataset)):  # type: ignore[misc]
        def __getitem__(self, index: int) -> Any:
            row_numbers.append(source.row_number(index))
            try:
                return super().__getitem__(index)
            except Exception as error:
                raise make_row_error(source, index, error) from error

        def itemlen(self, index: int) -> Any:
            try:
                return super().itemlen(index)
            except TypeError as error:
                raise make_row_error(source, index, TypeError("it is not a JSON object")) from error

    view = copy.copy(dataset)
    view.__class__ = TrackedDataset
    return view
