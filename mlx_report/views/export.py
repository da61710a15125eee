"""`export`: a row for each step, at full precision."""

import csv
import json
import math
from collections import defaultdict
from typing import Any, TextIO

from ..core.config import json_number
from ..core.formatting import printable
from ..judge.names import labels
from ..media import Text
from ..store.run import Run

_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")  # noqa: RUF001


def export(
    runs: list[Run], file: TextIO, file_format: str, rank: int | None, *, system: bool, named: bool
) -> None:
    """Write numbers and texts. With `system`, the machine's samples by `seconds` instead.

    With `named`, each row begins with its run's name and id.
    """
    tables = {run: _rows(run, rank, system=system) for run in runs}
    axis = "seconds" if system else "step"
    leading = ["run", "run_id", axis] if named else [axis]
    columns = {key: key for rows in tables.values() for row in rows.values() for key in row}
    for name in leading:
        while name in columns.values():  # A metric with the name of one of ours makes way.
            columns = {k: f"{c}_" if c.rstrip("_") == name else c for k, c in columns.items()}
    names = labels(runs)
    lines = (
        ([names[run], run.id, step] if named else [step], rows[step])
        for run, rows in tables.items()
        for step in sorted(rows)
    )
    if file_format == "jsonl":
        for first, row in lines:
            cells = {
                columns[k]: v if isinstance(v, str) else json_number(v) for k, v in row.items()
            }
            file.write(json.dumps(dict(zip(leading, first, strict=True)) | cells) + "\n")
        return
    writer, on_screen = csv.writer(file), file.isatty()
    writer.writerow([_cell(name, on_screen) for name in [*leading, *columns.values()]])
    for first, row in lines:
        writer.writerow([_cell(value, on_screen) for value in [*first, *map(row.get, columns)]])


def _rows(run: Run, rank: int | None, *, system: bool) -> dict[int, dict[str, Any]]:
    rows: dict[int, dict[str, Any]] = defaultdict(dict)
    for record in run.records(rank):
        if (record.axis == "seconds") == system:
            texts = {key: m.text for key, m in record.media.items() if isinstance(m, Text)}
            if row := record.values | texts:
                rows[record.step].update(row)
    return rows


def _cell(value: Any, on_screen: bool) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return json_number(value)
    if not isinstance(value, str):
        return value
    # A spreadsheet runs a cell that starts like a formula, even a quoted one.
    if value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r")):
        value = f"'{value}"
    return printable(value) if on_screen else value
