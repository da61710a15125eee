"""The output of `html`: one self-contained page for a run or a sweep."""

import contextlib
import functools
import json
import re
import shlex
import time
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from markupsafe import Markup
from plotly.offline import get_plotlyjs

from mlx_report.analysis.findings.advice import find_nearest_save, suggest_resume
from mlx_report.analysis.findings.comparison import Comparison, compare_runs
from mlx_report.analysis.findings.finding import Finding
from mlx_report.analysis.findings.machine_rules import compute_rank_stats
from mlx_report.analysis.monitored_metrics import list_metric_keys
from mlx_report.analysis.run_names import make_run_labels
from mlx_report.callbacks.delivery.live_page import MAX_REFRESH_SECONDS
from mlx_report.runs.layout import REPORT_FILE, REPORT_STAMP_FILE
from mlx_report.runs.run import StoredRun
from mlx_report.runs.weights import find_best_weights
from mlx_report.utils.config import flatten_config
from mlx_report.utils.files import lock_folder, write_bytes
from mlx_report.views import ranking
from mlx_report.views.columns import build_columns
from mlx_report.views.metric_groups import select_quality_keys
from mlx_report.views.next_step import choose_next_step, find_next_action
from mlx_report.views.page.answers import collect_answers, collect_forgotten, compare_best_two
from mlx_report.views.page.charts import collect_charts
from mlx_report.views.page.galleries import collect_galleries
from mlx_report.views.page.leaderboard import build_leaderboard, list_standings, recommend_run
from mlx_report.views.page.sharing import drop_placeholders, redact_runs
from mlx_report.views.run_verdict import describe_run
from mlx_report.views.templating import get_html_environment
from mlx_report.views.wording import Statement, suggest_generate

_MAX_PAGE_BYTES = 7_500_000  # Mail servers commonly accept 10 MB.
_MIN_MEDIA_BYTES = 500_000
_MAX_METRIC_COLUMNS = 12
_MAX_LABEL_LENGTH = 24  # What fits in a table on a phone.
_WORD = re.compile(r"(?:\de-\d|[^-_/ ])+[-_/ ]*|[-_/ ]+")  # A number such as 1e-05 is one word.
_PLOTLY_PLACEHOLDER = b"<script>/* Plotly */</script>"
# These are concatenated into one script, so a file's top level can use only the files before it.
_SCRIPT_FILES = (
    "state.js",
    "colors.js",
    "smoothing.js",
    "zoom.js",
    "charts.js",
    "keyboard_and_touch.js",
    "runs.js",
    "answers.js",
    "controls.js",
    "reading_position.js",
    "liveness.js",
)


class _Freshness(NamedTuple):
    """When a page was written, and what follows. The page's script reads these fields.

    Attributes:
        follow: For a live run, the seconds until the page is written again.
        stamp: The script beside the page that tells an open tab of a newer one, if there is one.
    """

    written: float
    follow: float | None = None
    stamp: str | None = None


class _NextStep(NamedTuple):
    text: str
    is_command: bool


def write_page(runs: list[StoredRun], path: Path, *, share: bool = False) -> None:
    """Write the HTML page for the runs to `path`, atomically. Nothing updates it later.

    Args:
        share: Build the page only from the parts of the runs that are known to be safe to publish.
    """
    comparison = compare_runs(redact_runs(runs) if share else runs)
    _write_html(path, _render_page(comparison, _Freshness(time.time()), share=share))


def write_run_page(run_path: Path, follow: float | None = None) -> None:
    """Write a run's page into the run's folder, and let any open tab know.

    The run is read under a lock, so that of several writers the last one has the newest data.

    Args:
        follow: While the run is live, the seconds until the page is written again.
    """
    with lock_folder(run_path):
        run = StoredRun(run_path)
        follow = follow if run.status == "running" else None
        freshness = _Freshness(time.time(), follow, REPORT_STAMP_FILE)
        html = _render_page(compare_runs([run]), freshness, share=False)
        _write_html(run_path / REPORT_FILE, html)
        stamp = f"onPageWritten({freshness.written});\n"
        write_bytes(run_path / REPORT_STAMP_FILE, stamp.encode(), durable=False)


def _write_html(path: Path, html: str) -> None:
    # Plotly goes in last, since the template would copy its megabytes several times over.
    encoded = html.encode("utf-8", "backslashreplace")
    write_bytes(path, encoded.replace(_PLOTLY_PLACEHOLDER, get_plotly_script()), durable=False)


def refresh_page(run_path: Path) -> None:
    """Rewrite a run's page if it has one. A failure to write it is ignored."""
    if (run_path / REPORT_FILE).exists():
        with contextlib.suppress(OSError):
            write_run_page(run_path, follow=MAX_REFRESH_SECONDS)


@functools.cache
def get_plotly_script() -> bytes:
    """Return a `<script>` element that contains the whole Plotly library."""
    return f"<script>{get_plotlyjs()}</script>".encode()


def _render_page(comparison: Comparison, freshness: _Freshness, *, share: bool) -> str:
    """Render the page, with a placeholder where Plotly goes."""
    runs = comparison.ranked
    charts = collect_charts(comparison)
    labels = list(make_run_labels(runs).values())
    short_labels = _shorten_labels(labels)
    statements = _describe_winner(comparison, share=share)
    headline = statements[0] if statements else None
    findings = dict(comparison.findings)
    next_step = None
    if not share and not comparison.ranking.mismatches:
        next_step, findings[runs[0]] = _choose_next_step(runs[0], statements, findings[runs[0]])
    script_data = {"runs": short_labels, "charts": charts.charts, **freshness._asdict()}
    context = {
        "share": share,
        "runs": runs,
        "labels": labels,
        "short_labels": short_labels,
        "is_sweep": len(runs) > 1,
    }
    answers_html = _render_answers(runs, headline, context)
    used_bytes = len(json.dumps(script_data)) + len(answers_html.encode(errors="replace"))
    free_bytes = _MAX_PAGE_BYTES - len(get_plotly_script()) - used_bytes
    metric_keys = select_quality_keys(list_metric_keys(runs))[:_MAX_METRIC_COLUMNS]
    template = get_html_environment().get_template("page/page.html")
    return template.render(
        **context,
        comparison=comparison,
        headline=headline,
        statements=statements,
        next_step=next_step,
        recommendation=recommend_run(comparison, headline) if len(runs) > 1 else None,
        leaderboard=build_leaderboard(
            comparison, short_labels, headline.task if headline else None
        ),
        standings=list_standings(comparison.ranking),
        weights=None if share else _locate_winner_weights(comparison),
        differences=comparison.described_differences,
        find_nearest_save=find_nearest_save,
        ranking=ranking,
        metric_columns=build_columns(runs, metric_keys),
        answers_html=Markup(answers_html),
        findings=_merge_findings(findings),
        alarms=[_list_alarm_kinds(findings[run]) for run in runs],
        ranks={
            index: compute_rank_stats(run) for index, run in enumerate(runs) if run.world_size > 1
        },
        settings=[drop_placeholders(flatten_config(run.config)) for run in runs],
        environments=[drop_placeholders(_flatten_environment(run)) for run in runs],
        charts=charts,
        galleries=collect_galleries(runs, max(free_bytes, _MIN_MEDIA_BYTES)),
        data=script_data,
        script=Markup(_read_script()),
    )


def _render_answers(
    runs: list[StoredRun], headline: Statement | None, context: dict[str, Any]
) -> str:
    """Render the sections that quote rows of data. Their size decides how much media fits."""
    answers = collect_answers(runs)
    suspects = {index: run.journals.suspects() for index, run in enumerate(runs)}
    template = get_html_environment().get_template("page/answers.html")
    return template.render(
        **context,
        answers=answers,
        run_changes=compare_best_two(runs, answers),
        forgotten=collect_forgotten(runs[0], headline.verdict if headline else None),
        suspects={index: review for index, review in suspects.items() if review},
    )


def _choose_next_step(
    run: StoredRun, statements: list[Statement], findings: list[Finding]
) -> tuple[_NextStep | None, list[Finding]]:
    """Return the next step that `show` gives, and the findings without its advice."""
    text, remaining = choose_next_step(run, statements, findings)
    if not text:
        resume = suggest_resume(run, str(run.path.resolve()))
        return _NextStep(resume.command, is_command=True) if resume else None, remaining
    actions = [action for finding in findings for action in finding.advice.actions]
    commands = {
        action.command for action in (*actions, find_next_action(run, statements)) if action
    }
    return _NextStep(text, is_command=text in commands), remaining


def _read_script() -> str:
    folder = resources.files("mlx_report.views") / "templates" / "page"
    return "\n".join((folder / name).read_text("utf-8") for name in _SCRIPT_FILES)


def _shorten_labels(labels: list[str]) -> list[str]:
    """Replace the leading and trailing words that all labels share with "…", if any is long."""
    if len(set(labels)) < 2 or max(map(len, labels)) <= _MAX_LABEL_LENGTH:
        return labels
    word_lists = [_WORD.findall(label) for label in labels]
    max_dropped = min(map(len, word_lists)) - 1  # Every label keeps at least one word.
    leading = min(_count_common_prefix(word_lists), max_dropped)
    reversed_lists = [words[::-1] for words in word_lists]
    trailing = min(_count_common_prefix(reversed_lists), max_dropped - leading)
    prefix = "…" if leading else ""
    suffix = "…" if trailing else ""
    middles = ["".join(words[leading : len(words) - trailing]) for words in word_lists]
    return [prefix + middle.rstrip("-_/ ") + suffix for middle in middles]


def _count_common_prefix(word_lists: list[list[str]]) -> int:
    count = 0
    for words in zip(*word_lists, strict=False):
        if len(set(words)) > 1:
            break
        count += 1
    return count


def _locate_winner_weights(comparison: Comparison) -> dict[str, Any] | None:
    """Return the folder of the winner's best weights, and the command that generates from them.

    The paths are absolute, since a page does not know its reader's working directory.
    """
    winner = comparison.winner
    if winner is None or comparison.ranking.mismatches:
        return None
    weights = find_best_weights(winner)
    if weights is None:
        return None
    folder = str(weights.path.resolve())
    return {"folder": folder, "action": suggest_generate(winner, folder, absolute=True)}


def _describe_winner(comparison: Comparison, *, share: bool) -> list[Statement]:
    """Describe the winner's results. There are none if the runs are not comparable."""
    winner = comparison.winner
    if winner is None or comparison.ranking.mismatches:
        return []
    return describe_run(winner, folder=str(winner.path.resolve()), with_private=not share)


def _list_alarm_kinds(findings: list[Finding]) -> list[str]:
    """List the kinds of the alarms that were raised during training, as opposed to before it."""
    return [finding.kind for finding in findings if finding.alarm and not finding.is_from_preflight]


def _merge_findings(
    findings_by_run: dict[StoredRun, list[Finding]],
) -> list[tuple[Finding, list[int]]]:
    """List each distinct finding once, with the indices of the runs that have it."""
    run_indices: dict[Finding, list[int]] = {}
    for index, findings in enumerate(findings_by_run.values()):
        for finding in findings:
            run_indices.setdefault(finding, []).append(index)
    return list(run_indices.items())


def _flatten_environment(run: StoredRun) -> dict[str, Any]:
    environment = {"id": run.id, "project": run.project} | flatten_config(run.environment)
    command = environment.get("command")
    if isinstance(command, list):
        environment["command"] = shlex.join(map(str, command))
    return environment
