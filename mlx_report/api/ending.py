"""What a launcher leaves behind, and prints, when its run has ended."""

from ..core.messages import tell
from ..store.layout import PAGE
from ..store.run import Run


def present(run: Run) -> None:
    # The views take a while to load, which the first step need not wait for.
    from ..views.ending import show_ending
    from ..views.page import write_page

    try:
        write_page([run], run.path / PAGE)
    except OSError as error:
        tell(f"cannot write the page: {error.strerror}. `mlx_report html` makes it later")
    finally:
        show_ending(run)
