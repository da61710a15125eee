"""`html`: one self-contained page for a run or a sweep."""

import contextlib
import functools
import json
import shlex
from importlib import resources
from pathlib import Path
from typing import Any

from markupsafe import Markup
from plotly.offline import get_plotlyjs

from ...core.config import flat_config
from ...findings.advice import nearest_save
from ...findings.comparison import Comparison, compare
from ...findings.finding import Finding
from ...findings.machine_rules import rank_figures
from ...findings.rules import findings
from ...judge.labels import Confusion
from ...judge.names import labels
from ...judge.objectives import all_keys
from ...judge.stored import evaluation
from ...store.files import write_bytes
from ...store.layout import PAGE
from ...store.locks import locked
from ...store.run import Run
from ...store.weights import best_of
from .. import contests, wording
from ..columns import columns
from ..groups import result_keys
from ..templating import html_templates
from .charts import collect_charts
from .galleries import collect_galleries
from .names import short_names
from .sharing import for_sharing, without_stand_ins

_PAGE_BYTES = 7_500_000  # Mail servers commonly take 10 MB.
_LEAST_MEDIA_BYTES = 500_000
_MOST_RESULTS = 12
_PLOTLYS_PLACE = b"<script>/* Plotly */</script>"


def write_page(runs: list[Run], path: Path, *, share: bool = False) -> None:
    """A page to `share` is made from only what is known to be harmless in the runs."""
    comparison = compare(for_sharing(runs) if share else runs)
    names, charts = labels(comparison.ranked), collect_charts(comparison)
    short = short_names(list(names.values()))
    data = {"runs": short, "charts": charts.charts}
    room = max(_PAGE_BYTES - len(plotly_element()) - len(json.dumps(data)), _LEAST_MEDIA_BYTES)
    found = _findings(comparison.ranked)
    page = (
        html_templates()
        .get_template("page/page.html")
        .render(
            share=share,
            comparison=comparison,
            runs=comparison.ranked,
            names=list(names.values()),
            short=short,
            weights=None if share else _weights(comparison),
            differences=comparison.differences,
            nearest_save=nearest_save,
            contests=contests,
            confusion_of=Confusion.of,
            results=columns(comparison.ranked, result_keys(all_keys(names))[:_MOST_RESULTS]),
            evaluations=[evaluation(run) for run in names],
            findings=[each for each in found if not each[0].is_of_the_launch],
            data_problems=[each for each in found if each[0].is_of_the_launch],
            ranks={
                index: rank_figures(run) for index, run in enumerate(names) if run.world_size > 1
            },
            settings=[without_stand_ins(flat_config(run.config)) for run in names],
            environments=[without_stand_ins(_environment(run)) for run in names],
            charts=charts,
            galleries=collect_galleries(comparison.ranked, room),
            data=data,
            script=Markup(_script()),
        )
    )
    # Plotly goes in last, since the template would copy its megabytes several times over.
    encoded = page.encode("utf-8", "backslashreplace")
    write_bytes(path, encoded.replace(_PLOTLYS_PLACE, plotly_element()), durable=False)


def refresh_page(run: Path) -> None:
    """Write a run's own page anew, if it has one and can. The last to write has read last."""
    if (run / PAGE).exists():
        with contextlib.suppress(OSError), locked(run):
            write_page([Run(run)], run / PAGE)


@functools.cache
def plotly_element() -> bytes:
    return f"<script>{get_plotlyjs()}</script>".encode()


def _script() -> str:
    folder = resources.files("mlx_report.views") / "templates" / "page"
    parts = ("state", "smoothing", "charts", "controls")
    return "\n".join((folder / f"{part}.js").read_text("utf-8") for part in parts)


def _weights(comparison: Comparison) -> dict[str, Any] | None:
    """Absolute, since a page does not know its reader's working directory."""
    run = comparison.winner
    weights = best_of(run) if run and not comparison.contest.unlike else None
    if run is None or weights is None:
        return None
    folder = str(weights.path.resolve())
    return {"folder": folder, "action": wording.trying(run, folder, absolute=True)}


def _findings(runs: list[Run]) -> list[tuple[Finding, list[int]]]:
    """Each once, with the runs that have it. Alarms come first."""
    found: dict[Finding, list[int]] = {}
    for index, run in enumerate(runs):
        for finding in findings(run):
            found.setdefault(finding, []).append(index)
    return sorted(found.items(), key=lambda each: not each[0].alarm)


def _environment(run: Run) -> dict[str, Any]:
    environment = {"id": run.id, "project": run.project} | flat_config(run.environment)
    if isinstance(command := environment.get("command"), list):
        environment["command"] = shlex.join(map(str, command))
    return environment
