"""A launcher's page and final summary. Views are imported late, so training starts sooner."""

from pathlib import Path

from mlx_report.runs.run import StoredRun
from mlx_report.utils.messages import warn


def write_run_page(run: Path, follow: float | None = None) -> None:
    """Write a run's HTML report. `follow` is the number of seconds until it is next written."""
    from mlx_report.views import page

    page.write_run_page(run, follow)


def report_run_end(run: StoredRun) -> None:
    """Write the HTML report of a run that has ended, and print its summary."""
    from mlx_report.views.run_summary import show_run_summary

    try:
        write_run_page(run.path)
    except OSError as error:
        warn(
            f"cannot write the HTML report: {error.strerror}. Create it later with `mlx_report "
            "html`"
        )
    finally:
        show_run_summary(run)
