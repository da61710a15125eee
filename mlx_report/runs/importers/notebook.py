"""Runs from a Jupyter notebook, whose outputs are read as a console log."""

from collections.abc import Iterator
from typing import Any

from mlx_report.runs.importers.console import runs_in_log
from mlx_report.runs.importers.imported_run import ImportedRun


def is_notebook(document: Any) -> bool:
    return isinstance(document, dict) and isinstance(document.get("cells"), list)


def runs_in_notebook(document: dict[str, Any], source: str) -> Iterator[ImportedRun]:
    cells = ("".join(map(_text, cell.get("outputs") or ())) for cell in document["cells"])
    return runs_in_log("".join(f"{text}\n" for text in cells), f"{source} (its outputs)")


def _text(output: dict[str, Any]) -> str:
    """A stream's pieces can end anywhere. Any other output is whole lines."""
    if "text" in output:
        return "".join(output["text"])
    if "ename" in output:
        return f"\n{output['ename']}: {output.get('evalue', '')}\n"
    return f"\n{''.join(output.get('data', {}).get('text/plain', ''))}\n"
