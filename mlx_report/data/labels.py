"""What sort of answers a split has, from a tally that stays small."""

from collections import Counter
from collections.abc import Iterable

_MOST_LABELS, _LONGEST_LABEL = 1000, 80
_ROWS_A_LABEL, _MOST_STRAYS = 4, 0.1  # A stray is an answer that is no label, or comes once.


class LabelCounter:
    """Counts short answers, to tell whether they are drawn from a few."""

    def __init__(self) -> None:
        self._counts, self.rows = Counter[str](), 0

    def add(self, answer: str) -> None:
        self.rows += 1
        has_room = answer in self._counts or len(self._counts) <= _MOST_LABELS
        if has_room and len(answer) <= _LONGEST_LABEL:
            self._counts[answer] += 1

    def counts(self) -> dict[str, int]:
        """The commonest first. It is empty if the answers are not labels."""
        repeated = sum(count for count in self._counts.values() if count > 1)
        is_few = 1 < len(self._counts) <= min(self.rows / _ROWS_A_LABEL, _MOST_LABELS)
        if is_few and repeated >= (1 - _MOST_STRAYS) * self.rows:
            return dict(self._counts.most_common())
        return {}


def find_labels(answers: Iterable[str]) -> list[str]:
    """The commonest first. It is empty if they are not labels."""
    labels = LabelCounter()
    for answer in answers:
        labels.add(answer)
    return list(labels.counts())
