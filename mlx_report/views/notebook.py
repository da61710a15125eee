"""Runs in a notebook's output. It is small and has no script, so it survives saving and sharing."""

from mlx_report.analysis.findings.comparison import compare_runs
from mlx_report.analysis.findings.rules import diagnose_run
from mlx_report.analysis.run_names import make_run_labels
from mlx_report.loop.loss_chart import render_loss_chart
from mlx_report.runs.run import StoredRun
from mlx_report.utils.formatting import to_data_url
from mlx_report.views import ranking, verdicts
from mlx_report.views.show import default_metrics
from mlx_report.views.templating import html_templates


def run_as_html(run: StoredRun) -> str:
    run.refresh()
    curves = {key: run.curve(key) for key in default_metrics(run)}
    picture = render_loss_chart(curves, ("best", run.best.step) if run.best else None)
    return (
        html_templates()
        .get_template("notebook_run.html")
        .render(
            run=run,
            picture=picture and to_data_url(picture, "image/png"),
            statements=verdicts.of_run(run),
            findings=diagnose_run(run),
        )
    )


def runs_as_html(runs: list[StoredRun]) -> str:
    statement = ranking.of_comparison(compare_runs(runs)) if runs[1:] else None
    template = html_templates().get_template("notebook_runs.html")
    return template.render(names=make_run_labels(runs), statement=statement)
