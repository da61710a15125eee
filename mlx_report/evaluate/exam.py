"""The held-out examples of an evaluation, as one model's tokenizer and settings give them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.digest import digest
from ..core.formatting import counted
from ..core.messages import UsageError, tell
from ..core.recipe import Recipe
from ..data.examples import Example, HeldOut
from ..data.leaks import RowHashes, leaked_rows
from ..data.splits import NoHeldOutData, read_split
from ..judge import stored
from ..store.run import Run
from ..trainers.mlx_lm.data import Source
from .measure import Asking, Batching, Measured, Subject, measure

_USUAL_LENGTH, _USUAL_BATCH = 2048, 4  # mlx-lm's defaults


@dataclass(frozen=True, kw_only=True)
class Choice:
    """Which rows to score on: by default the training's test set, or else its validation set.

    -1 `examples` takes all.
    """

    data: str | None = None
    split: str | None = None
    examples: int = 500


@dataclass(frozen=True)
class Exam:
    """The rows to score on.

    Attributes:
        left_out: How many of the source's rows were trained on.
        rows: A checksum of all its rows.
    """

    source: Source
    examples: list[Example]
    left_out: int
    rows: str
    is_masked: bool
    batching: Batching

    def put_to(self, subject: Subject, asking: Asking | None = None) -> Measured:
        return measure(subject, self.examples, self.batching, asking)

    def is_validation_of(self, run: Run) -> bool:
        """Whether the run chose its best weights by these rows. Older runs leave only the name."""
        start = stored.validation(run, 0)
        if start is None:
            return Path(self.source.name).name == "valid.jsonl"
        validated = {each.id for each in start.tuned}
        shared = sum(each.id in validated for each in self.examples)
        return 2 * shared >= min(len(validated), len(self.examples))

    @property
    def questions(self) -> list[Example]:
        return [example for example in self.examples if example.is_question]


def prepare_exam(recipe: Recipe, tokenizer: Any, choice: Choice, trained: list[RowHashes]) -> Exam:
    """Without the rows that are in any of the tables of `trained` rows.

    Raises:
        NoHeldOutData: There are no rows, or all were trained on.
        UsageError: They cannot be read.
    """
    if choice.data:
        recipe = recipe.changed(data=choice.data, hf_dataset=None)
    elif recipe.train_mode not in (None, "sft"):
        raise NoHeldOutData(
            f"the rows of a {recipe.train_mode} run have no one answer to score. --data takes a "
            "folder or a file of chats or completions"
        )
    if recipe.mask_prompt is None and Path(recipe.data).exists():
        # The answers are learned however a model was trained, and the prompts may not be.
        recipe = recipe.changed(mask_prompt=True)
    source, limit = _read(recipe, tokenizer, choice.split), recipe.max_seq_length or _USUAL_LENGTH
    rows = HeldOut(source, limit)
    rows.leaked = leaked_rows(source, trained)
    chosen = rows.choose(choice.examples, with_leaked=False)
    examples = [each for each in chosen if max(each.masked, 1) < len(each.tokens)]
    if rows.leaked and not chosen:
        raise NoHeldOutData(
            f"all {counted(len(rows.leaked), 'row')} of {source.name} were trained on. --split or "
            "--data names others"
        )
    if not examples:
        cause = rows.unreadable[0] if rows.unreadable else f"{source.name} has no token to score"
        raise UsageError(str(cause))
    if rows.unreadable:
        tell(f"{rows.unreadable[0]}. Left out: {len(rows.unreadable):,} in all")
    batching = Batching(max(recipe.batch_size or _USUAL_BATCH, 1), limit)
    content = digest(sorted(rows.ids.values()))
    return Exam(source, examples, len(rows.leaked), content, bool(recipe.mask_prompt), batching)


def _read(recipe: Recipe, tokenizer: Any, split: str | None) -> Source:
    for name in [split] if split else ["test", "valid"]:
        if (source := read_split(recipe, name, tokenizer)) is not None:
            return source
    what = f"{split}.jsonl" if split else "test.jsonl or valid.jsonl"
    where = f"{recipe.data} has no {what}" if recipe.data else "no data are recorded"
    raise NoHeldOutData(f"{where}. --data takes a folder with {what}, or a file of rows")
