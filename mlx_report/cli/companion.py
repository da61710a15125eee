"""The entry point of the companion: a process beside a training that syncs and notifies."""

from mlx_report.api.run_end import write_run_page
from mlx_report.callbacks.delivery.companion.server import serve
from mlx_report.runs.run import StoredRun


class _Views:
    """The views that a companion may use. They are imported on demand, as most need none."""

    write_page = staticmethod(write_run_page)

    def format_end_notification(self, run: StoredRun) -> tuple[str, str]:
        from mlx_report.views import notification

        return notification.format_end_notification(run)

    def format_stall_notification(self, run: StoredRun, seconds: float) -> tuple[str, str]:
        from mlx_report.views import notification

        return notification.format_stall_notification(run, seconds)


def main() -> None:
    """Serve the training process that started this one, until its run has ended."""
    serve(_Views())
