"""Runs from the console logs of mlx-lm, mlx-vlm and mlx-lm-lora."""

from collections.abc import Iterator

from mlx_report.runs.importers.console.parser import parse_log
from mlx_report.runs.importers.imported_run import ImportedReport, ImportedRun
from mlx_report.utils.formatting import format_count
from mlx_report.utils.messages import warn

_SHOWN_LINES = 5


def runs_in_log(text: str, source: str) -> Iterator[ImportedRun]:
    log = parse_log(text)
    if log.unreadable:
        warn(f"{source}: could not read all of {format_count(len(log.unreadable), 'report line')}")
        for number, line in log.unreadable[:_SHOWN_LINES]:
            warn(f"  line {number}: {line[:160]}")
    for error in log.failures[:_SHOWN_LINES]:
        warn(f"{source}: left out a command that ended before its first report, with {error}")
    for index, run in enumerate(log.runs, 1):
        overwritten = {path for later in log.runs[index:] for path in later.saved}
        # Of two files of one step, the numbered one is the less likely to be overwritten.
        by_length = sorted(run.saved.items(), key=lambda each: len(each[0]))
        saved = {step: path for path, step in by_length if path not in overwritten}
        points = [ImportedReport(*record) for record in run.records()]
        has_died = run.ending is not None and run.ending[0] != "finished"
        yield ImportedRun("mlx-lm", points, *run.outcome(), run.config, saved, has_died=has_died)
