"""The program that a trainer starts as its companion."""

from mlx_report.api.ending import write_run_page
from mlx_report.callbacks.delivery.companion.server import serve
from mlx_report.runs.run import StoredRun


class _Views:
    """Each loads when it is needed, since most companions need none."""

    write_page = staticmethod(write_run_page)

    def format_end_notification(self, run: StoredRun) -> tuple[str, str]:
        from mlx_report.views import notification

        return notification.format_end_notification(run)

    def format_stall_notification(self, run: StoredRun, seconds: float) -> tuple[str, str]:
        from mlx_report.views import notification

        return notification.format_stall_notification(run, seconds)


def main() -> None:
    serve(_Views())
