"""What reading or converting a file has skipped or changed, so that it can be reported."""

from mlx_report.analysis.findings.data_problems import PROBLEM_KINDS, DataProblem


class Notes:
    """Line numbers by kind of problem. Reading a file a second time adds nothing."""

    def __init__(self) -> None:
        self._lines: dict[tuple[str, str], set[int]] = {}

    def add(self, kind: str, *lines: int, what: str = "") -> None:
        """Record a problem. Without `what`, it has the usual wording of its kind."""
        self._lines.setdefault((kind, what or PROBLEM_KINDS[kind].description), set()).update(lines)

    def problems(self, file: str, unit: str) -> list[DataProblem]:
        return [
            DataProblem(kind=kind, file=file, lines=sorted(lines), description=what, unit=unit)
            for (kind, what), lines in self._lines.items()
        ]
