"""Record what reading or converting a file has skipped or changed, so that it can be reported."""

from mlx_report.analysis.findings.data_problems import PROBLEM_KINDS, DataProblem


class ConversionNotes:
    """Line numbers by kind of problem. Reading a file a second time adds nothing."""

    def __init__(self) -> None:
        self._lines: dict[tuple[str, str], set[int]] = {}

    def add(self, kind: str, *lines: int, description: str = "") -> None:
        """Record a problem on some lines. The description defaults to that of its kind."""
        description = description or PROBLEM_KINDS[kind].description
        self._lines.setdefault((kind, description), set()).update(lines)

    def to_problems(self, file: str, unit: str) -> list[DataProblem]:
        """Return the notes as problems of a file, whose `unit` is "line" or "row"."""
        return [
            DataProblem(
                kind=kind, file=file, lines=sorted(lines), description=description, unit=unit
            )
            for (kind, description), lines in self._lines.items()
        ]
