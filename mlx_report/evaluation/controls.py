"""The rows of the two controls that are asked otherwise: after examples, and blind."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice, zip_longest

from ..core.sequences import by_kind
from ..data.examples import Example
from ..data.markup import turns_in
from ..data.rows import Message, Row, text_of
from ..data.template import Template

USUAL_SHOTS = 8
_TRIES_A_SHOT = 3
_ROOM_FOR = 0.9  # of the held-out rows


class Prompting:
    """The base's prompt: the user's instruction, and training rows as examples.

    Args:
        training: In an order that follows from their content.
        shots: None takes the usual number, or one for each label.
    """

    def __init__(
        self,
        template: Template,
        examples: Sequence[Example],
        training: Sequence[Row],
        labels: Sequence[str],
        shots: int | None,
        instruction: str | None,
    ) -> None:
        self._template, self._instruction = template, instruction
        held_out = {each.row.identity().exchange for each in examples}
        self._has_one_system = len({_system_of(each.row) for each in examples}) == 1
        self.shots: list[Row] = []
        wanted = max(USUAL_SHOTS, len(labels)) if shots is None else shots
        long_one = sorted(examples, key=lambda each: len(each.whole))[
            int(_ROOM_FOR * len(examples))
        ]
        unseen = (
            row for row in _by_turns(training, labels) if row.identity().exchange not in held_out
        )
        for row in islice(unseen, _TRIES_A_SHOT * wanted):
            self.shots.append(row)
            if self.of(long_one) is None:
                self.shots.pop()
            if len(self.shots) == wanted:
                break

    def of(self, example: Example) -> Example | None:
        """None if it would pass the length limit, or the template refuses it."""
        prompted = example.asking(self._row(example.row), self._template)
        return prompted if prompted and prompted.is_whole and example.is_whole else None

    def _row(self, row: Row) -> Row:
        shots = sorted(self.shots, key=Row.content_id)  # which mixes the labels
        if row.text is not None and not self._template.tokenizer.has_chat_template:
            end = self._template.tokenizer.eos_token
            before = f"{self._instruction}\n\n" if self._instruction else ""
            before += "".join(f"{(shot.text or '').removesuffix(end)}{end}" for shot in shots)
            return _after(before + row.asked[0]["content"], row)
        system = _system_of(row) if self._has_one_system else ""
        turns = [turn for each in (*shots, row) for turn in _exchanges(each, system)]
        if self._instruction:
            turns[0] = _led_by(self._instruction, turns[0])
        opening: list[Message] = [{"role": "system", "content": system}] if system else []
        return Row([*opening, *turns], row.tools, rejected=row.rejected)


def _by_turns(training: Sequence[Row], labels: Sequence[str]) -> Iterator[Row]:
    """Each label once, and then each again."""
    if not labels:
        return iter(training)
    by_label: dict[str, list[Row]] = {label: [] for label in labels}
    for row in training:
        by_label.get(row.answer, []).append(row)
    return (row for row in chain(*zip_longest(*by_label.values())) if row is not None)


def _system_of(row: Row) -> str:
    return "\n".join(text_of(turn) for turn in row.asked if turn["role"] == "system")


def _exchanges(row: Row, shared_system: str) -> list[Message]:
    """Its turns. A system prompt of its own leads the first, since a chat has room for one."""
    turns = row.turns
    if row.text is not None:
        turns = [*turns_in(row.asked[0]["content"], "user"), row.turns[-1]]
    system = _system_of(Row(turns))
    first, *others = (turn for turn in turns if turn["role"] != "system")
    return [first if system in ("", shared_system) else _led_by(system, first), *others]


def _led_by(words: str, turn: Message) -> Message:
    return {**turn, "content": f"{words}\n\n{text_of(turn)}"}


def partners(examples: Sequence[Example]) -> list[int]:
    """For each, another row with another prompt: of its own kind, where there is one.

    It is empty if all have the same prompt.
    """
    found = _partners_among(examples, range(len(examples)))
    for group in by_kind([each.row.kind() for each in examples]):
        found |= _partners_among(examples, group)
    return [found[at] for at in sorted(found)]


def _partners_among(examples: Sequence[Example], places: Sequence[int]) -> dict[int, int]:
    """Each is the next by content."""
    order = sorted(places, key=lambda at: examples[at].id)
    prompts = [examples[at].row.identity().prompt for at in order]
    if len(set(prompts)) < 2:
        return {}
    found = {}
    for place, at in enumerate(order):
        later = (each % len(order) for each in range(place + 1, place + len(order)))
        others = (order[each] for each in later if prompts[each] != prompts[place])
        found[at] = first = next(others)
        if examples[first].id == examples[at].id:
            found[at] = next(
                (each for each in others if examples[each].id != examples[at].id), first
            )
    return found


def after_other_prompts(examples: Sequence[Example], template: Template) -> list[Example]:
    """Each answer after its partner's prompt, where that fits the length limit."""
    swapped = []
    for example, at in zip(examples, partners(examples), strict=False):
        own, other = example.row, examples[at].row
        if own.text is None:
            row = Row([*other.asked, own.turns[-1]], other.tools)
        else:
            row = _after(other.asked[0]["content"], own)
        blind = example.asking(row, template)
        if blind and blind.is_whole and example.is_whole:
            swapped.append(blind)
    return swapped


def _after(prompt: str, row: Row) -> Row:
    """A text row's answer, after another prompt."""
    rest = (row.text or "")[len(row.asked[0]["content"]) :]
    return Row([{"role": "user", "content": prompt}, row.turns[-1]], text=prompt + rest)
