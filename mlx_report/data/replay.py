"""Make replayed rows: the base model's own answers, trained on so that it does not forget them.

The built-in prompts in `replay_prompts.txt` were written by a language model. They are in a mixed
order, so that any number of them is varied.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

from mlx_report.data.chat_template import ChatTemplate
from mlx_report.data.inspection import SplitInspector
from mlx_report.data.leaks import TURNS
from mlx_report.data.rows import REPLAY_KEY, Row, make_exchange

_MIN_ROUND_SIZE = 8  # prompts, so that the last few answers are also generated in a batch


@dataclass(frozen=True, kw_only=True)
class ReplayRequest:
    """How many prompts to replay, and how to get their answers.

    Attributes:
        prompts: The candidates, in the order in which they are tried.
        answer: Returns the base model's answer to each prompt, or None where it did not finish.
    """

    count: int
    prompts: Sequence[str]
    answer: Callable[[Sequence[str]], list[str | None]]


@dataclass(kw_only=True)
class ReplayCounts:
    """What became of the prompts that were tried. The field names are JSON keys.

    Attributes:
        present: The data already had a replayed row for them.
        unfinished: The answer was empty, or was cut off at the token limit.
        too_long: The row would not fit `--max-seq-length`.
        repeated: The data, or an earlier prompt, has the same prompt.
    """

    requested: int
    added: int = 0
    present: int = 0
    unfinished: int = 0
    too_long: int = 0
    repeated: int = 0

    @property
    def missing(self) -> int:
        """How many of the requested rows the copy lacks."""
        return self.requested - self.added - self.present


def read_built_in_prompts() -> list[str]:
    """Return the prompts that `--replay` uses by default."""
    file = resources.files(__package__).joinpath("replay_prompts.txt")
    return file.read_text("utf-8").splitlines()


def make_replayed_rows(
    request: ReplayRequest,
    splits: Mapping[str, SplitInspector],
    keys: Mapping[str, str],
    template: ChatTemplate,
) -> tuple[list[dict[str, Any]], ReplayCounts]:
    """Make rows of the first prompts whose answers are complete and fit the length limit.

    Args:
        splits: The data that the rows are for.
        keys: Maps mlx-lm's default keys to those of the training rows.
    """
    training = splits["train"]
    taken_prompts = set[int]()
    replayed_prompts = set[int]()
    for split in splits.values():
        for table in (split.identities(), split.earlier_turn_hashes()):
            taken_prompts.update(table[:, TURNS].tolist())
        replayed_prompts.update(split.replayed_hashes()[:, TURNS].tolist())

    counts = ReplayCounts(requested=request.count)
    records = []
    for prompt, answer in _generate_as_needed(request, counts):
        if answer is None:
            counts.unfinished += 1
            continue
        fields = _make_fields(prompt, answer, keys, template)
        row = Row.from_fields(fields, training.source.answer_after)
        prompt_hash = row.identity().turns
        if len(template.tokenize(row)) > training.limit:
            counts.too_long += 1
            continue
        if prompt_hash in taken_prompts:
            counts.repeated += 1
        elif prompt_hash in replayed_prompts:
            counts.present += 1
        else:
            counts.added += 1
            records.append({keys[key]: value for key, value in fields.items()} | {REPLAY_KEY: True})
        taken_prompts.add(prompt_hash)
    return records, counts


def _generate_as_needed(
    request: ReplayRequest, counts: ReplayCounts
) -> Iterator[tuple[str, str | None]]:
    """Yield prompts with their answers for as long as `counts` says that rows are missing."""
    start = 0
    while counts.missing and start < len(request.prompts):
        prompts = request.prompts[start : start + max(counts.missing, _MIN_ROUND_SIZE)]
        start += len(prompts)
        for exchange in zip(prompts, request.answer(prompts), strict=True):
            if counts.missing:
                yield exchange


def _make_fields(
    prompt: str, answer: str, keys: Iterable[str], template: ChatTemplate
) -> dict[str, Any]:
    """Return an exchange in the format that has these default keys."""
    if "messages" in keys:
        return {"messages": make_exchange(prompt, answer)}
    if "completion" in keys:
        return {"prompt": prompt, "completion": answer}
    tokenizer = template.tokenizer
    if not tokenizer.has_chat_template:
        return {"text": prompt + answer}
    # mlx-lm adds the end token to a text row, and most tokenizers add the start token.
    text = template.render(make_exchange(prompt, answer)).rstrip().removesuffix(tokenizer.eos_token)
    if tokenizer.encode("")[:1] == [tokenizer.bos_token_id]:
        text = text.removeprefix(tokenizer.bos_token)
    return {"text": text}
