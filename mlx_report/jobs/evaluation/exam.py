"""The held-out examples of an evaluation, as one model's tokenizer and settings give them."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...analysis.paired import stored_parts
from ...core.messages import UsageError, notify
from ...store.run import Run
from ...trainers import mlx_lm_data
from ...trainers.base_model import could_be_on_the_hub
from ...trainers.mlx_lm_data import RowFormat, Source
from ..data.held_out import Example, HeldOut
from ..data.inspection import Inspection, leaks

_DEFAULTS = {"max_seq_length": 2048, "batch_size": 4}


class NoHeldOutData(UsageError):
    """There is nothing to score on, as opposed to something that cannot be read."""


@dataclass(frozen=True)
class Exam:
    """The rows to score on. `leaked` has the numbers of those that the training set has too."""

    source: Source
    examples: list[Example]
    leaked: set[int]
    max_length: int
    batch_size: int
    training_rows: int | None

    def is_validation_of(self, run: Run) -> bool:
        """Whether the run chose its best weights by these rows. Older runs leave only the name."""
        if validated := stored_parts(run, "val_nll", 0):
            return 2 * sum(each.id in validated for each in self.examples) >= min(
                len(validated), len(self.examples)
            )
        return Path(self.source.name).name == "valid.jsonl"

    @property
    def questions(self) -> list[Example]:
        return [example for example in self.examples if example.is_question]


def prepare_exam(
    settings: Mapping[str, Any], tokenizer: Any, data: str | None, split: str | None, count: int
) -> Exam:
    """`data` and `split` replace the training's data, and the test set or else the validation set.

    A `count` of -1 takes all examples.

    Raises:
        UsageError: The data are missing or cannot be read.
    """
    settings = {**_DEFAULTS, **{name: v for name, v in settings.items() if v is not None}}
    wanted = {**settings, "data": data, "hf_dataset": None} if data else settings
    for name in [split] if split else ["test", "valid"]:
        if (source := _read(wanted, name, tokenizer)) is not None:
            break
    else:
        what = f"{split}.jsonl" if split else "test.jsonl or valid.jsonl"
        where = f"{wanted['data']} has no {what}" if wanted.get("data") else "no data are recorded"
        raise NoHeldOutData(f"{where}. --data takes a folder with {what}, or a file of rows")
    limit = settings["max_seq_length"]
    rows = HeldOut(source.rows, source, limit)
    examples = [each for each in rows.choose(count) if max(each.masked, 1) < len(each.tokens)]
    if not examples:
        cause = rows.unreadable[0] if rows.unreadable else f"{source.name} has no token to score"
        raise UsageError(str(cause))
    if rows.unreadable:
        notify(f"{rows.unreadable[0]}. Left out: {len(rows.unreadable):,} in all")
    training = None
    with contextlib.suppress(UsageError):  # The evaluation does not depend on it.
        training = _read(settings, "train", tokenizer)
    leaked = _leaked(examples, source, training, tokenizer) if training else set()
    size = max(settings["batch_size"], 1)
    return Exam(source, examples, leaked, limit, size, len(training.rows) if training else None)


def _read(settings: Mapping[str, Any], split: str, tokenizer: Any) -> Source | None:
    data = settings.get("data")
    if not (settings.get("hf_dataset") or data):
        return None
    if mlx_lm_data.is_local(settings):
        path = Path(str(data))
        path = path / f"{split}.jsonl" if path.is_dir() else path
        source = mlx_lm_data.read_file(path, tokenizer, settings) if path.is_file() else None
        return source if source and source.rows else None
    has_an_owner = "/" in str(data) and could_be_on_the_hub(str(data))
    if not (settings.get("hf_dataset") or has_an_owner):
        return None
    try:
        rows = mlx_lm_data.load_from_hub(settings, tokenizer).get(split)
    except (ImportError, UsageError) as error:
        raise NoHeldOutData(f"{data} is not on disk, and {error}. Give --data") from error
    return rows and Source(mlx_lm_data.hub_sources(settings)[split].name, rows=rows)  # type: ignore[return-value]


def _leaked(examples: list[Example], source: Source, training: Source, tokenizer: Any) -> set[int]:
    tables = []
    chosen = [source.index(each.line) for each in examples]
    for split, indices in ((source, chosen), (training, range(len(training.rows)))):
        inspection, row_format = Inspection(split, tokenizer, 0), RowFormat(split.rows)
        for index in indices:
            inspection.add(split.number(index), split.rows[index], row_format, tokenize=False)
        tables.append(inspection.identities())
    return set(tables[0][leaks(*tables), 0].tolist())
