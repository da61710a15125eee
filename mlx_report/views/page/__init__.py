"""`html`: one self-contained page for a run or a sweep."""

import contextlib
import functools
import json
import shlex
import time
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import Any

from markupsafe import Markup
from plotly.offline import get_plotlyjs

from mlx_report.analysis.findings.advice import find_nearest_save
from mlx_report.analysis.findings.comparison import Comparison, compare_runs
from mlx_report.analysis.findings.finding import Finding
from mlx_report.analysis.findings.machine_rules import compute_rank_stats
from mlx_report.analysis.monitored_metrics import list_metric_keys
from mlx_report.analysis.run_names import make_run_labels
from mlx_report.callbacks.delivery.live_page import MAX_REFRESH_SECONDS
from mlx_report.runs.layout import REPORT_FILE
from mlx_report.runs.run import StoredRun
from mlx_report.runs.weights import find_best_weights
from mlx_report.utils.config import flatten_config
from mlx_report.utils.files import lock_folder, write_bytes
from mlx_report.views import ranking, verdicts, wording
from mlx_report.views.columns import build_columns
from mlx_report.views.groups import result_keys
from mlx_report.views.page.answers import collect_answers
from mlx_report.views.page.charts import collect_charts
from mlx_report.views.page.galleries import collect_galleries
from mlx_report.views.page.leaderboard import standings
from mlx_report.views.page.names import short_names
from mlx_report.views.page.sharing import for_sharing, without_stand_ins
from mlx_report.views.templating import html_templates
from mlx_report.views.wording import Statement

_PAGE_BYTES = 7_500_000  # Mail servers commonly take 10 MB.
_LEAST_MEDIA_BYTES = 500_000
_MOST_RESULTS = 12
_PLOTLYS_PLACE = b"<script>/* Plotly */</script>"


def write_page(
    runs: list[StoredRun], path: Path, *, share: bool = False, follow: float | None = None
) -> None:
    """Write it to `path`, in one piece.

    Args:
        share: Make it from only what is known to be harmless in the runs.
        follow: The seconds after which it will be written anew, and an open tab should look.
    """
    comparison = compare_runs(for_sharing(runs) if share else runs)
    runs, charts = comparison.ranked, collect_charts(comparison)
    names = list(make_run_labels(runs).values())
    short, statements = short_names(names), _statements(comparison, share)
    settings = [without_stand_ins(flatten_config(run.config)) for run in runs]
    headline = _headline(statements)
    data = {
        "runs": short,
        "charts": charts.charts,
        "standings": [asdict(each) for each in standings(comparison, short, headline)],
        "follow": follow if runs[0].status == "running" else None,
        "written": time.time(),
    }
    room = max(_PAGE_BYTES - len(plotly_element()) - len(json.dumps(data)), _LEAST_MEDIA_BYTES)
    found = comparison.findings
    page = (
        html_templates()
        .get_template("page/page.html")
        .render(
            share=share,
            comparison=comparison,
            runs=runs,
            names=names,
            short=short,
            headline=headline,
            statements=statements,
            weights=None if share else _weights(comparison),
            differences=comparison.differences,
            nearest_save=find_nearest_save,
            contests=ranking,
            results=build_columns(runs, result_keys(list_metric_keys(runs))[:_MOST_RESULTS]),
            answers=collect_answers(runs),
            findings=_each_once(found),
            alarms=[[each.kind for each in found[run] if _is_an_alarm(each)] for run in runs],
            ranks={
                at: compute_rank_stats(run) for at, run in enumerate(runs) if run.world_size > 1
            },
            settings=settings,
            environments=[without_stand_ins(_environment(run)) for run in runs],
            charts=charts,
            galleries=collect_galleries(runs, room),
            data=data,
            script=Markup(_script()),
        )
    )
    # Plotly goes in last, since the template would copy its megabytes several times over.
    encoded = page.encode("utf-8", "backslashreplace")
    write_bytes(path, encoded.replace(_PLOTLYS_PLACE, plotly_element()), durable=False)


def write_run_page(run: Path, follow: float | None = None) -> None:
    """Into the run's folder. Of several writers, the last to write has read last."""
    with lock_folder(run):
        write_page([StoredRun(run)], run / REPORT_FILE, follow=follow)


def refresh_page(run: Path) -> None:
    """Write a run's own page anew, if it has one and can."""
    if (run / REPORT_FILE).exists():
        with contextlib.suppress(OSError):
            write_run_page(run, follow=MAX_REFRESH_SECONDS)


@functools.cache
def plotly_element() -> bytes:
    return f"<script>{get_plotlyjs()}</script>".encode()


def _script() -> str:
    folder = resources.files("mlx_report.views") / "templates" / "page"
    parts = (
        "state",
        "smoothing",
        "zoom",
        "charts",
        "standings",
        "hands",
        "runs",
        "controls",
        "follow",
    )
    return "\n".join((folder / f"{part}.js").read_text("utf-8") for part in parts)


def _weights(comparison: Comparison) -> dict[str, Any] | None:
    """Absolute, since a page does not know its reader's working directory."""
    run = comparison.winner
    weights = find_best_weights(run) if run and not comparison.ranking.mismatches else None
    if run is None or weights is None:
        return None
    folder = str(weights.path.resolve())
    return {"folder": folder, "action": wording.trying(run, folder, absolute=True)}


def _statements(comparison: Comparison, share: bool) -> list[Statement]:
    """The leader's verdicts."""
    run = comparison.winner
    if run is None or comparison.ranking.mismatches:
        return []
    return verdicts.of_run(run, folder=str(run.path.resolve()), with_private=not share)


def _headline(statements: list[Statement]) -> Statement | None:
    """The task's verdict where those same weights have one, since that is what counts."""
    steps = [each.verdict.step for each in statements if each.verdict]
    by_task = (
        each for each in statements if each.task and each.verdict and each.verdict.step == steps[0]
    )
    return next(by_task, statements[0] if statements else None)


def _is_an_alarm(finding: Finding) -> bool:
    return finding.alarm and not finding.is_from_preflight


def _each_once(found: dict[StoredRun, list[Finding]]) -> list[tuple[Finding, list[int]]]:
    """With the indices of the runs that have it."""
    runs_of: dict[Finding, list[int]] = {}
    for index, findings in enumerate(found.values()):
        for finding in findings:
            runs_of.setdefault(finding, []).append(index)
    return list(runs_of.items())


def _environment(run: StoredRun) -> dict[str, Any]:
    environment = {"id": run.id, "project": run.project} | flatten_config(run.environment)
    if isinstance(command := environment.get("command"), list):
        environment["command"] = shlex.join(map(str, command))
    return environment
