"""The inputs of the baselines: few-shot prompts, and answers under another row's prompt."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice, zip_longest

from mlx_report.data.chat_markers import split_turns
from mlx_report.data.chat_template import ChatTemplate
from mlx_report.data.held_out import Sample, TokenizedSample
from mlx_report.data.rows import Message, Row, get_message_text
from mlx_report.utils.sequences import group_indices

DEFAULT_SHOTS = 8
_TRIES_PER_SHOT = 3
_SHARE_THAT_MUST_FIT = 0.9  # of the held-out rows, within the length limit


class FewShotPrompt:
    """Puts the user's instruction and some training rows before a sample's prompt.

    Args:
        training: The rows to take the shots from, in an order that follows from their content.
        shots: How many to take. None takes the default number, or one for each label.
    """

    def __init__(
        self,
        *,
        template: ChatTemplate,
        samples: Sequence[TokenizedSample],
        training: Sequence[Row],
        labels: Sequence[str],
        shots: int | None,
        instruction: str | None,
    ) -> None:
        self._template = template
        self._instruction = instruction
        self._has_one_system = len({_get_system_prompt(sample.row) for sample in samples}) == 1
        self.shots: list[Row] = []
        count = max(DEFAULT_SHOTS, len(labels)) if shots is None else shots
        by_length = sorted(samples, key=lambda sample: len(sample.all_tokens))
        long_sample = by_length[int(_SHARE_THAT_MUST_FIT * len(samples))]
        held_out = {sample.row.identity().exchange for sample in samples}
        rows = _alternate_labels(training, labels)
        unseen = (row for row in rows if row.identity().exchange not in held_out)
        for row in islice(unseen, _TRIES_PER_SHOT * count):
            self.shots.append(row)
            if self.apply(long_sample) is None:
                self.shots.pop()
            if len(self.shots) == count:
                break

    def apply(self, sample: TokenizedSample) -> TokenizedSample | None:
        """Return the prompted sample, or None if it is too long or the template refuses it."""
        return _tokenize_if_complete(sample, self._build_row(sample.row), self._template)

    def _build_row(self, row: Row) -> Row:
        """Return the row with the instruction and the shots before it."""
        shots = sorted(self.shots, key=Row.content_id)  # which mixes the labels
        if row.text is not None and not self._template.tokenizer.has_chat_template:
            end = self._template.tokenizer.eos_token
            before = f"{self._instruction}\n\n" if self._instruction else ""
            before += "".join(f"{(shot.text or '').removesuffix(end)}{end}" for shot in shots)
            return _with_text_prompt(before + row.prompt_turns[0]["content"], row)
        system = _get_system_prompt(row) if self._has_one_system else ""
        turns = [turn for part in (*shots, row) for turn in _get_dialogue(part, system)]
        if self._instruction:
            turns[0] = _prepend(self._instruction, turns[0])
        opening: list[Message] = [{"role": "system", "content": system}] if system else []
        return Row([*opening, *turns], row.tools, rejected=row.rejected)


def _alternate_labels(training: Sequence[Row], labels: Sequence[str]) -> Iterator[Row]:
    """Yield a row of each label, then a second of each, and so on."""
    if not labels:
        return iter(training)
    by_label: dict[str, list[Row]] = {label: [] for label in labels}
    for row in training:
        by_label.get(row.answer, []).append(row)
    return (row for row in chain(*zip_longest(*by_label.values())) if row is not None)


def _get_system_prompt(row: Row) -> str:
    return "\n".join(
        get_message_text(turn) for turn in row.prompt_turns if turn["role"] == "system"
    )


def _get_dialogue(row: Row, shared_system: str) -> list[Message]:
    """Return a row's turns. A chat has one system prompt, so any other joins the first turn."""
    turns = row.turns
    if row.text is not None:
        turns = [*split_turns(row.prompt_turns[0]["content"], "user"), row.turns[-1]]
    system = _get_system_prompt(Row(turns))
    first, *others = (turn for turn in turns if turn["role"] != "system")
    return [first if system in ("", shared_system) else _prepend(system, first), *others]


def _prepend(text: str, turn: Message) -> Message:
    return {**turn, "content": f"{text}\n\n{get_message_text(turn)}"}


def find_shuffle_partners(samples: Sequence[Sample]) -> list[int]:
    """Return, for each sample, the index of one whose prompt the shuffled baseline gives it.

    A partner has a different input, and the same kind of answer where possible. The list is empty
    if all samples have the same input.
    """
    partner_of = _find_partners_among(samples, range(len(samples)))
    for group in group_indices([sample.row.kind() for sample in samples]):
        partner_of |= _find_partners_among(samples, group)
    return [partner_of[index] for index in sorted(partner_of)]


def _find_partners_among(samples: Sequence[Sample], indices: Sequence[int]) -> dict[int, int]:
    """Pair each sample with the next by content id, from another chat if possible."""
    order = sorted(indices, key=lambda index: samples[index].id)
    inputs = [samples[index].prompt_hash for index in order]
    if len(set(inputs)) < 2:
        return {}
    partner_of = {}
    for place, index in enumerate(order):
        later = (other % len(order) for other in range(place + 1, place + len(order)))
        others = (order[other] for other in later if inputs[other] != inputs[place])
        first = next(others)
        chat = samples[index].chat_id
        strangers = (other for other in chain([first], others) if samples[other].chat_id != chat)
        partner_of[index] = next(strangers, first)
    return partner_of


def with_other_prompt(
    sample: TokenizedSample, other: TokenizedSample, template: ChatTemplate
) -> TokenizedSample | None:
    """Put a sample's answer after another's prompt. Return None if that is too long."""
    if sample.row.text is None:
        row = Row([*other.row.prompt_turns, sample.row.turns[-1]], other.row.tools)
    else:
        row = _with_text_prompt(other.row.prompt_turns[0]["content"], sample.row)
    return _tokenize_if_complete(sample, row, template)


def _tokenize_if_complete(
    sample: TokenizedSample, row: Row, template: ChatTemplate
) -> TokenizedSample | None:
    """Return the sample with another row, or None if the length limit cuts either's answer."""
    changed = sample.with_row(row, template)
    if changed and changed.has_full_answer and sample.has_full_answer:
        return changed
    return None


def _with_text_prompt(prompt: str, row: Row) -> Row:
    """Return a plain-text row with the text before its answer replaced."""
    rest = (row.text or "")[len(row.prompt_turns[0]["content"]) :]
    return Row([{"role": "user", "content": prompt}, row.turns[-1]], text=prompt + rest)
