"""The training rows that `eval --split train` found doubtful, as a run stores them.

They have their own file, outside the journal, so that no verdict or tracker can draw on them.
"""

from pathlib import Path

import msgspec

from mlx_report.runs.layout import SUSPECTS_FILE
from mlx_report.utils.files import write_bytes
from mlx_report.utils.messages import warn


class SuspectRow(msgspec.Struct, frozen=True, kw_only=True):
    """A training row, and the answer that the model gives to its prompt."""

    line: int
    prompt: str
    expected: str
    answer: str


class SuspectRows(msgspec.Struct, frozen=True, kw_only=True):
    """The latest review of a run's training rows. The field names are stored keys.

    Attributes:
        step: The step of the weights that were used, if it is known.
        unit: What the file's rows are counted in, such as "line".
        examples: The number of rows that were reviewed.
        rows: The doubtful ones, the most doubtful first.
    """

    step: int | None
    file: str
    unit: str
    examples: int
    rows: list[SuspectRow]


def write_suspects(run: Path, suspects: SuspectRows) -> None:
    """Replace a run's suspect rows, atomically."""
    write_bytes(run / SUSPECTS_FILE, msgspec.json.encode(suspects))


def read_suspects(run: Path) -> SuspectRows | None:
    """Read a run's suspect rows. Return None if there is no review, and warn if it is damaged."""
    path = run / SUSPECTS_FILE
    try:
        return msgspec.json.decode(path.read_bytes(), type=SuspectRows)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.DecodeError, UnicodeError):
        warn(f"cannot read {path}. To replace it, run `mlx_report eval --split train`")
        return None
