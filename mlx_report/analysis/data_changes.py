"""How the training rows of two runs differ, from the row hashes that each run stored."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from mlx_report.runs.run import StoredRun
from mlx_report.runs.trained_rows import read_trained_rows

# The first columns of a stored table are a row's index, its hash, and the hash of its prompt.
_INDEX = 0
_ROW_AND_PROMPT = slice(1, 3)

RowCounts = Counter[tuple[int, int]]  # by the hashes of a row and of its prompt


class RowChanges(NamedTuple):
    """How many rows were added, were removed, and kept their prompt but got another answer."""

    added: int
    removed: int
    changed: int

    def describe(self) -> str:
        """Return a phrase such as "12 added, 3 with another answer"."""
        counts = {"added": self.added, "removed": self.removed, "with another answer": self.changed}
        parts = [f"{count:,} {label}" for label, count in counts.items() if count]
        return ", ".join(parts) or "only order or formatting changed"


def read_row_counts(run: StoredRun) -> RowCounts | None:
    """Return how often each row is in a run's own training set, or None if that was not stored."""
    tables = read_trained_rows(run.path).tables
    if not tables:
        return None
    # A chat has an entry for each of its answers. Their sum stands for the whole row.
    indices, positions = np.unique(tables[0][:, _INDEX], return_inverse=True)
    hashes = np.zeros((len(indices), 2), np.int64)
    np.add.at(hashes, positions, tables[0][:, _ROW_AND_PROMPT])
    return Counter((row, prompt) for row, prompt in hashes.tolist())


def compare_rows(before: RowCounts, after: RowCounts) -> RowChanges:
    """Count the changes from one training set to another. The order of rows does not matter."""
    old_prompts = Counter(prompt for _, prompt in (before - after).elements())
    new_prompts = Counter(prompt for _, prompt in (after - before).elements())
    changed = (old_prompts & new_prompts).total()
    return RowChanges(
        added=new_prompts.total() - changed, removed=old_prompts.total() - changed, changed=changed
    )
