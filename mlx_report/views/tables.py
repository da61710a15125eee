"""`export`: a row for each step or each run, at full precision."""

import csv
import json
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple, TextIO

from mlx_report.analysis.monitored_metrics import summarize_metrics
from mlx_report.analysis.run_names import make_run_labels
from mlx_report.analysis.stored import read_verdict
from mlx_report.runs.media import Text
from mlx_report.runs.run import StoredRun
from mlx_report.utils.config import flatten_config, to_json_number
from mlx_report.utils.formatting import escape_unprintable

_OF_A_RUN = "run run_id status steps seconds objective best best_step verdict".split()
_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")  # noqa: RUF001


class Sheet(NamedTuple):
    """Rows by column. A row lacks the cells that are empty."""

    columns: list[str]
    rows: list[dict[str, Any]]


def tabulate_steps(
    runs: list[StoredRun], rank: int | None = None, *, system: bool = False, named: bool = False
) -> Sheet:
    """Numbers and texts. With `system`, the machine's samples by `seconds` instead.

    With `named`, each row begins with its run's name and id.
    """
    names, axis, rows = make_run_labels(runs), "seconds" if system else "step", []
    tables = {run: _rows(run, rank, system=system) for run in runs}
    for run, table in tables.items():
        whose = {"run": names[run], "run_id": run.id} if named else {}
        rows += [(whose | {axis: step}, row) for step, row in sorted(table.items())]
    as_reported = (key for table in tables.values() for row in table.values() for key in row)
    return _sheet(["run", "run_id", axis] if named else [axis], as_reported, rows)


def tabulate_runs(runs: list[StoredRun]) -> Sheet:
    """How each ended, its settings, and the last value of each of its metrics."""
    names, rows = make_run_labels(runs), []
    for run in runs:
        best, found = run.best, read_verdict(run)
        ours: list[Any] = [names[run], run.id, run.status, run.summary.step, run.summary.seconds]
        ours += [
            best and best.key,
            best and best.value,
            best and best.step,
            found and found.outcome,
        ]
        settings = {
            k: json.dumps(v) if isinstance(v, list) else v
            for k, v in flatten_config(run.config).items()
        }
        results = {f"last/{key}": each.last for key, each in summarize_metrics(run).items()}
        rows.append((dict(zip(_OF_A_RUN, ours, strict=True)), settings | results))
    return _sheet(_OF_A_RUN, (key for _, row in rows for key in row), rows)


def _sheet(
    leading: list[str], keys: Iterable[str], rows: list[tuple[dict[str, Any], dict[str, Any]]]
) -> Sheet:
    """Each row has our cells, and the user's."""
    columns = {key: key for key in keys}
    for name in leading:
        while name in columns.values():  # A key with the name of one of ours makes way.
            columns = {k: f"{c}_" if c.rstrip("_") == name else c for k, c in columns.items()}
    renamed = [ours | {columns[key]: value for key, value in row.items()} for ours, row in rows]
    return Sheet([*leading, *columns.values()], renamed)


def write_table(sheet: Sheet, file: TextIO, file_format: str) -> None:
    if file_format == "jsonl":
        for row in sheet.rows:
            cells = {k: to_json_number(v) if isinstance(v, float) else v for k, v in row.items()}
            file.write(json.dumps(cells) + "\n")
        return
    writer, on_screen = csv.writer(file), file.isatty()
    writer.writerow([_cell(name, on_screen) for name in sheet.columns])
    for row in sheet.rows:
        writer.writerow([_cell(row.get(name), on_screen) for name in sheet.columns])


def _rows(run: StoredRun, rank: int | None, *, system: bool) -> dict[int, dict[str, Any]]:
    rows: dict[int, dict[str, Any]] = defaultdict(dict)
    for record in run.records(rank):
        if (record.axis == "seconds") == system:
            texts = {key: m.text for key, m in record.media.items() if isinstance(m, Text)}
            if row := record.values | texts:
                rows[record.step].update(row)
    return rows


def _cell(value: Any, on_screen: bool) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return to_json_number(value)
    if not isinstance(value, str):
        return value
    # A spreadsheet runs a cell that starts like a formula, even a quoted one.
    if value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r")):
        value = f"'{value}"
    return escape_unprintable(value) if on_screen else value
