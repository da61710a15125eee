"""The files in a data folder, by the names that mlx-lm looks for."""

from pathlib import Path

from mlx_report.findings.data_report import Problem

_DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx", ".txt", ".md")
OTHER_NAMES = {
    "train": ("training",),
    "valid": ("val", "validation", "dev", "eval"),
    "test": ("testing",),
}


def misnamed_files(folder: Path) -> dict[str, Problem]:
    """By split: a file that was likely meant for it, where the one that mlx-lm reads is missing."""
    files = sorted(path for path in folder.glob("[!.]*") if path.is_file())
    files = [path for path in files if path.suffix.lower() in _DATA_SUFFIXES]
    files.sort(key=lambda path: _DATA_SUFFIXES.index(path.suffix.lower()))
    found = {}
    for split, others in OTHER_NAMES.items():
        meant = (path for path in files if path.name.lower().partition(".")[0] in (split, *others))
        if not (folder / f"{split}.jsonl").exists() and (path := next(meant, None)):
            what = f"mlx-lm does not read this file; did you mean {split}.jsonl?"
            found[split] = Problem("misnamed_file", str(path), [], what)
    return found
