"""What a launcher leaves behind, and prints. The views load late, so no first step waits."""

from pathlib import Path

from ..core.messages import tell
from ..store.run import Run


def write_own_page(run: Path, follow: float | None = None) -> None:
    from ..views import page

    page.write_own_page(run, follow)


def present(run: Run) -> None:
    from ..views.ending import show_ending

    try:
        write_own_page(run.path)
    except OSError as error:
        tell(f"cannot write the page: {error.strerror}. `mlx_report html` makes it later")
    finally:
        show_ending(run)
