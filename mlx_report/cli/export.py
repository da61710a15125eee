"""`mlx_report export`."""

import io
import sys
from argparse import Namespace

from ..core.messages import tell
from ..store.files import atomic_file
from ..views.export import export
from .paths import newest_run, output_file, runs_at


def main(args: Namespace) -> int:
    runs = runs_at([args.path])
    if runs[1:] and not args.all:
        count, runs = len(runs), [newest_run(args.path)]
        tell(f"this is only the newest of {count} runs, {runs[0].path}. --all exports them all")
    options = {"system": args.system, "named": args.all}
    file_format = args.format or ("jsonl" if str(args.output).endswith(".jsonl") else "csv")
    if args.output in (None, "-", "/dev/stdout"):
        export(runs, sys.stdout, file_format, args.rank, **options)
        return 0
    with atomic_file(output_file(args.output)) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        export(runs, text, file_format, args.rank, **options)
        text.detach()
    return 0
