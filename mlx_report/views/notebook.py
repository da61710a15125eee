"""HTML for a notebook cell. It is small and has no script, so it survives saving and sharing."""

from mlx_report.analysis.findings.comparison import compare_runs
from mlx_report.analysis.findings.rules import diagnose_run
from mlx_report.analysis.run_names import make_run_labels
from mlx_report.loop.progress.loss_chart import render_loss_chart
from mlx_report.runs.run import StoredRun
from mlx_report.utils.formatting import to_data_url
from mlx_report.views.ranking import describe_comparison
from mlx_report.views.run_verdict import describe_run
from mlx_report.views.show import select_default_metrics
from mlx_report.views.templating import get_html_environment


def render_run_html(run: StoredRun) -> str:
    """Refresh a run, and render its summary, verdicts, findings and chart as HTML."""
    run.refresh()
    curves = {key: run.curve(key) for key in select_default_metrics(run)}
    chart = render_loss_chart(curves, ("best", run.best.step) if run.best else None)
    template = get_html_environment().get_template("notebook_run.html")
    return template.render(
        run=run,
        chart_url=to_data_url(chart, "image/png") if chart else None,
        statements=describe_run(run),
        findings=diagnose_run(run),
    )


def render_runs_html(runs: list[StoredRun]) -> str:
    """Render runs as an HTML table, followed by the winner if there are several."""
    statement = describe_comparison(compare_runs(runs)) if len(runs) > 1 else None
    template = get_html_environment().get_template("notebook_runs.html")
    return template.render(names=make_run_labels(runs), statement=statement)
