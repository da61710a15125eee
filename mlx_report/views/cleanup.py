"""The output of `clean`: the files that can be deleted, or were deleted."""

from typing import Any

from mlx_report.analysis.deletable_files import DeletableFiles, count_bytes_freed
from mlx_report.analysis.findings.commands import shorten_path
from mlx_report.utils.formatting import format_bytes
from mlx_report.views.terminal import make_console, make_table


def show_cleanup(items: list[DeletableFiles], *, deleted: bool) -> None:
    """Print a table of deletable files and the space that deleting them frees.

    Args:
        deleted: Whether the files have been deleted. False for a dry run.
    """
    console = make_console()
    if not items:
        console.print("Nothing was deleted." if deleted else "Nothing to delete.")
        return
    sizes = count_bytes_freed(items)
    rows = [
        (format_bytes(size), item.kind, shorten_path(item.run.path))
        for size, item in zip(sizes, items, strict=True)
    ]
    console.print(make_table(["size", "what", "run"], rows, numeric=range(1)))
    # A copy-on-write clone shares its bytes with a file that stays, and no size shows that.
    total = f"up to {format_bytes(sum(sizes))}"
    if deleted:
        console.print(f"Deleted the files, freeing {total}.")
        return
    console.print(f"Nothing was deleted. Add --yes to delete these files and free {total}.")
    if any(item.kind == "checkpoints" for item in items):
        console.print("A run cannot be resumed once its checkpoints are deleted.")


def as_json(items: list[DeletableFiles], *, deleted: bool) -> dict[str, Any]:
    """Return the output of `clean --json`."""
    sizes = count_bytes_freed(items)
    entries = [
        {"run": item.run.id, "kind": item.kind, "bytes": size, "files": list(item.files)}
        for size, item in zip(sizes, items, strict=True)
    ]
    return {"deleted": deleted, "bytes": sum(sizes), "items": entries}
