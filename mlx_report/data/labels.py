"""Detect whether a split's answers are class labels, in bounded memory."""

from collections import Counter
from collections.abc import Iterable

_MAX_LABELS = 1000
_MAX_LABEL_LENGTH = 80
_MIN_ROWS_PER_LABEL = 4
_MAX_STRAY_SHARE = 0.1  # A stray is an answer that is too long for a label, or occurs once.


class LabelCounter:
    """Counts short answers, to detect whether they come from a small set of labels."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self.rows = 0

    def add(self, answer: str) -> None:
        """Count one row's answer."""
        self.rows += 1
        has_room = answer in self._counts or len(self._counts) <= _MAX_LABELS
        if has_room and len(answer) <= _MAX_LABEL_LENGTH:
            self._counts[answer] += 1

    def counts(self) -> dict[str, int]:
        """Return each label's count, most common first, or {} if the answers are not labels."""
        repeated = sum(count for count in self._counts.values() if count > 1)
        has_few_labels = 1 < len(self._counts) <= min(self.rows / _MIN_ROWS_PER_LABEL, _MAX_LABELS)
        if has_few_labels and repeated >= (1 - _MAX_STRAY_SHARE) * self.rows:
            return dict(self._counts.most_common())
        return {}


def find_labels(answers: Iterable[str]) -> list[str]:
    """Return the distinct answers, most common first, or [] if they are not class labels."""
    counter = LabelCounter()
    for answer in answers:
        counter.add(answer)
    return list(counter.counts())
