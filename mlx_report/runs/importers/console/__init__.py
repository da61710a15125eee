"""Import runs from the console output of mlx-lm, mlx-vlm and mlx-lm-lora, also in a notebook."""

from collections.abc import Iterator
from typing import Any

from mlx_report.runs.importers.console.parser import ParsedLog, parse_log
from mlx_report.runs.importers.imported_run import ImportedReport, ImportedRun
from mlx_report.utils.formatting import format_count
from mlx_report.utils.messages import warn

_MAX_LINES_SHOWN = 5


def parse_console_runs(text: str, source: str) -> Iterator[ImportedRun]:
    """Yield the runs in a console log, and warn of what could not be read.

    Args:
        source: What to call the log in warnings.
    """
    log = parse_log(text)
    _warn_about_problems(log, source)
    for index, run in enumerate(log.runs):
        overwritten = {path for later in log.runs[index + 1 :] for path in later.saved}
        # Of two files of one step, the longer name is numbered, and less likely to be overwritten.
        paths = sorted(run.saved, key=len)
        saved = {run.saved[path]: path for path in paths if path not in overwritten}
        reports = [ImportedReport(step, values) for step, values in run.build_records()]
        status, reason = run.infer_outcome()
        yield ImportedRun(
            trainer="mlx-lm",
            reports=reports,
            status=status,
            reason=reason,
            config=run.config,
            saved=saved,
            has_died=run.ending is not None and run.ending.status != "finished",
        )


def _warn_about_problems(log: ParsedLog, source: str) -> None:
    if log.unreadable:
        warn(f"{source}: could not read all of {format_count(len(log.unreadable), 'report line')}")
        for number, line in log.unreadable[:_MAX_LINES_SHOWN]:
            warn(f"  line {number}: {line[:160]}")
    for error in log.failures[:_MAX_LINES_SHOWN]:
        warn(f"{source}: skipped a command that ended before its first report, with {error}")


def is_notebook(document: Any) -> bool:
    """Return whether parsed JSON is a Jupyter notebook."""
    return isinstance(document, dict) and isinstance(document.get("cells"), list)


def parse_notebook_runs(document: dict[str, Any], source: str) -> Iterator[ImportedRun]:
    """Return the runs in a notebook, whose outputs are read as one console log."""
    pieces: list[str] = []
    for cell in document["cells"]:
        pieces.extend(map(_get_output_text, cell.get("outputs") or ()))
        pieces.append("\n")
    return parse_console_runs("".join(pieces), f"{source} (its outputs)")


def _get_output_text(output: dict[str, Any]) -> str:
    """Return a cell output's text. A stream may end mid-line; other outputs get whole lines."""
    if "text" in output:
        return "".join(output["text"])
    if "ename" in output:
        return f"\n{output['ename']}: {output.get('evalue', '')}\n"
    text = "".join(output.get("data", {}).get("text/plain", ""))
    return f"\n{text}\n"
