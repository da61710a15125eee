"""`clean`: what can go, or has gone."""

from typing import Any

from mlx_report.analysis.deletable_files import DeletableFiles, count_bytes_freed
from mlx_report.utils.formatting import format_bytes
from mlx_report.views.terminal import console, short_path, table


def show_cleanup(items: list[DeletableFiles], *, deleted: bool) -> None:
    out = console()
    if not items:
        out.print("Nothing was deleted." if deleted else "Nothing can go.")
        return
    freed = count_bytes_freed(items)
    sized = zip(freed, items, strict=True)
    rows = ((format_bytes(size), item.kind, short_path(item.run.path)) for size, item in sized)
    out.print(table(["size", "what", "run"], rows, range(1)))
    # Clones share their bytes with files that stay, and no size shows that.
    total = f"up to {format_bytes(sum(freed))}"
    if deleted:
        out.print(f"Deleted, which freed {total}.")
        return
    out.print(f"Nothing was deleted. --yes frees {total}.")
    if any(item.kind == "checkpoints" for item in items):
        out.print("A run without checkpoints cannot be resumed to train it further.")


def as_json(items: list[DeletableFiles], *, deleted: bool) -> dict[str, Any]:
    freed = count_bytes_freed(items)
    listed = [
        {"run": item.run.id, "kind": item.kind, "bytes": size, "files": list(item.files)}
        for size, item in zip(freed, items, strict=True)
    ]
    return {"deleted": deleted, "bytes": sum(freed), "items": listed}
