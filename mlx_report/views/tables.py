"""The output of `export`: CSV or JSONL with a row for each step or run, at full precision."""

import csv
import json
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple, TextIO

from mlx_report.analysis.monitored_metrics import summarize_metrics
from mlx_report.analysis.run_names import make_run_labels
from mlx_report.analysis.stored_results import read_training_verdict, read_verdict
from mlx_report.runs.media import Text
from mlx_report.runs.run import StoredRun
from mlx_report.utils.config import flatten_config, to_json_number
from mlx_report.utils.formatting import escape_unprintable

_RUN_COLUMNS = (
    "run run_id status steps seconds objective best best_step verdict final_verdict".split()
)
_FORMULA_PREFIXES = ("=", "+", "-", "@", "＝", "＋", "－", "＠")  # noqa: RUF001

_Cells = dict[str, Any]


class Sheet(NamedTuple):
    """A table to export. Each row maps column names to values, and may omit its empty cells."""

    columns: list[str]
    rows: list[_Cells]


def tabulate_steps(
    runs: list[StoredRun], rank: int | None = None, *, system: bool = False, named: bool = False
) -> Sheet:
    """Build a table of the logged numbers and texts, with a row for each step of each run.

    Args:
        rank: The process of a distributed run whose records are read.
        system: Tabulate the system metrics instead, with a row for each second.
        named: Begin each row with its run's name and id.
    """
    labels = make_run_labels(runs)
    axis = "seconds" if system else "step"
    rows = []
    logged_keys: list[str] = []
    for run in dict.fromkeys(runs):
        cells_by_step = _read_logged_cells(run, rank, system=system)
        run_cells = {"run": labels[run], "run_id": run.id} if named else {}
        rows += [(run_cells | {axis: step}, cells) for step, cells in sorted(cells_by_step.items())]
        for cells in cells_by_step.values():
            logged_keys.extend(cells)
    fixed_columns = ["run", "run_id", axis] if named else [axis]
    return _build_sheet(fixed_columns, logged_keys, rows)


def _read_logged_cells(run: StoredRun, rank: int | None, *, system: bool) -> dict[int, _Cells]:
    """Merge the numbers and texts of a run's records, by step."""
    cells_by_step: dict[int, _Cells] = defaultdict(dict)
    for record in run.records(rank):
        if (record.axis == "seconds") != system:
            continue
        texts = {key: media.text for key, media in record.media.items() if isinstance(media, Text)}
        cells = record.values | texts
        if cells:
            cells_by_step[record.step].update(cells)
    return cells_by_step


def tabulate_runs(runs: list[StoredRun]) -> Sheet:
    """Build a table with a row for each run: its outcome, config and last metric values."""
    labels = make_run_labels(runs)
    rows = []
    for run in runs:
        best = run.best
        verdict = read_training_verdict(run)
        final_verdict = read_verdict(run)
        fixed_cells = {
            "run": labels[run],
            "run_id": run.id,
            "status": run.status,
            "steps": run.summary.step,
            "seconds": run.summary.seconds,
            "objective": best.key if best else None,
            "best": best.value if best else None,
            "best_step": best.step if best else None,
            "verdict": verdict.outcome if verdict else None,
            "final_verdict": final_verdict.outcome if final_verdict else None,
        }
        user_cells = {
            key: json.dumps(value) if isinstance(value, list) else value
            for key, value in flatten_config(run.config).items()
        }
        for key, summary in summarize_metrics(run).items():
            user_cells[f"last/{key}"] = summary.last
        rows.append((fixed_cells, user_cells))
    user_keys = (key for _, user_cells in rows for key in user_cells)
    return _build_sheet(_RUN_COLUMNS, user_keys, rows)


def _build_sheet(
    fixed_columns: list[str], user_keys: Iterable[str], rows: list[tuple[_Cells, _Cells]]
) -> Sheet:
    """Join fixed and user-named columns. A user key that clashes gets a trailing underscore.

    Args:
        rows: For each row, its fixed cells and its user-named cells.
    """
    column_names = {key: key for key in user_keys}
    for fixed_name in fixed_columns:
        while fixed_name in column_names.values():
            # Keys that already end in underscores get one more, so that they stay distinct.
            column_names = {
                key: f"{name}_" if name.rstrip("_") == fixed_name else name
                for key, name in column_names.items()
            }
    joined_rows = [
        fixed_cells | {column_names[key]: value for key, value in user_cells.items()}
        for fixed_cells, user_cells in rows
    ]
    return Sheet([*fixed_columns, *column_names.values()], joined_rows)


def write_table(sheet: Sheet, file: TextIO, file_format: str) -> None:
    """Write a table as JSON Lines if `file_format` is "jsonl", and otherwise as CSV."""
    if file_format == "jsonl":
        for row in sheet.rows:
            cells = {
                name: to_json_number(value) if isinstance(value, float) else value
                for name, value in row.items()
            }
            file.write(json.dumps(cells) + "\n")
        return
    writer = csv.writer(file)
    is_terminal = file.isatty()
    writer.writerow([_escape_csv_cell(name, is_terminal=is_terminal) for name in sheet.columns])
    for row in sheet.rows:
        writer.writerow(
            [_escape_csv_cell(row.get(name), is_terminal=is_terminal) for name in sheet.columns]
        )


def _escape_csv_cell(value: Any, *, is_terminal: bool) -> Any:
    """Spell out a non-finite number, and make text safe for a spreadsheet or a terminal."""
    if isinstance(value, float) and not math.isfinite(value):
        return to_json_number(value)
    if not isinstance(value, str):
        return value
    # A spreadsheet runs a cell that starts like a formula, even a quoted one.
    if value.lstrip().startswith(_FORMULA_PREFIXES) or value.startswith(("\t", "\r")):
        value = f"'{value}"
    return escape_unprintable(value) if is_terminal else value
