"""Finding the rows that weights are to be scored on."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.digest import digest
from ..core.formatting import counted
from ..core.messages import UsageError, tell
from ..core.recipe import Recipe
from ..data.examples import HeldOut
from ..data.leaks import RowHashes, leaked_among, table_of
from ..data.rows import Row
from ..data.splits import NoHeldOutData, read_split, sample_of
from ..data.template import Template
from ..judge import stored
from ..store.run import Run
from ..trainers.mlx_lm.data import Source
from .exam import Exam
from .measure import Batching
from .method import Method

_USUAL_LENGTH, _USUAL_BATCH = 2048, 4  # mlx-lm's defaults


@dataclass(frozen=True, kw_only=True)
class Choice:
    """Which rows to score on: by default the training's test set, or else its validation set.

    -1 `examples` takes all.
    """

    data: str | None = None
    split: str | None = None
    examples: int = 500


def prepare_exam(
    recipe: Recipe, tokenizer: Any, choice: Choice, trained: list[RowHashes], method: Method
) -> Exam:
    """Without the rows that are in any of the tables of `trained` rows.

    Raises:
        NoHeldOutData: There are no rows, or all were trained on.
        UsageError: They cannot be read.
    """
    as_trained, template = recipe, Template(tokenizer)
    if choice.data:
        recipe = recipe.changed(data=choice.data, hf_dataset=None)
    elif recipe.goal is None:
        raise NoHeldOutData(
            f"the rows of a {recipe.train_mode} run have no one answer to score. --data takes a "
            "folder or a file of chats or completions"
        )
    if recipe.mask_prompt is None and Path(recipe.data).exists():
        # The answers are learned however a model was trained, and the prompts may not be.
        recipe = recipe.changed(mask_prompt=True)
    source, limit = _read(recipe, tokenizer, choice.split), recipe.max_seq_length or _USUAL_LENGTH
    rows = HeldOut(source, limit, template)
    rows.leaked = leaked_among(table_of(source), trained)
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
    return Exam(
        source=source,
        examples=examples,
        template=template,
        batching=Batching(max(recipe.batch_size or _USUAL_BATCH, 1), limit),
        method=method,
        training=_training_rows(tokenizer, recipe, as_trained),
        trained=trained,
        left_out=len(rows.leaked),
        rows=digest(sorted(rows.ids.values())),
    )


def _read(recipe: Recipe, tokenizer: Any, split: str | None) -> Source:
    for name in [split] if split else ["test", "valid"]:
        if (source := read_split(recipe, name, tokenizer)) is not None:
            return source
    what = f"{split}.jsonl" if split else "test.jsonl or valid.jsonl"
    where = f"{recipe.data} has no {what}" if recipe.data else "no data are recorded"
    raise NoHeldOutData(f"{where}. --data takes a folder with {what}, or a file of rows")


def _training_rows(tokenizer: Any, *recipes: Recipe) -> list[Row]:
    """Of the first that has any. One file of rows is the held-out one."""
    for recipe in (each for each in recipes if each.hf_dataset or not Path(each.data).is_file()):
        with contextlib.suppress(UsageError):  # They may be of another kind, or gone.
            if training := read_split(recipe, "train", tokenizer):
                return sample_of(training)
    return []


def is_validation_of(exam: Exam, run: Run) -> bool:
    """Whether the run chose its best weights by these rows. Older runs leave only the name."""
    start = stored.validation(run, 0)
    if start is None:
        return Path(exam.source.name).name == "valid.jsonl"
    validated = {each.id for each in start.tuned}
    shared = sum(each.id in validated for each in exam.examples)
    return 2 * shared >= min(len(validated), len(exam.examples))
