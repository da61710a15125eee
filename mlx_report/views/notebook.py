"""Runs in a notebook's output. It is small and has no script, so it survives saving and sharing."""

from ..findings.comparison import compare
from ..findings.rules import findings
from ..judge.names import labels
from ..loop.loss_picture import loss_picture
from ..media.base import data_url
from ..store.run import Run
from . import contests, run_verdicts
from .show import default_metrics
from .templating import html_templates


def run_as_html(run: Run) -> str:
    run.refresh()
    curves = {key: run.curve(key) for key in default_metrics(run)}
    picture = loss_picture(curves, ("best", run.best.step) if run.best else None)
    return (
        html_templates()
        .get_template("notebook_run.html")
        .render(
            run=run,
            picture=picture and data_url(picture, "image/png"),
            statements=run_verdicts.of_run(run),
            findings=findings(run),
        )
    )


def runs_as_html(runs: list[Run]) -> str:
    statement = contests.of_comparison(compare(runs)) if runs[1:] else None
    template = html_templates().get_template("notebook_runs.html")
    return template.render(names=labels(runs), statement=statement)
