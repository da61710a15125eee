"""`mlx_report label`."""

from argparse import Namespace

from mlx_report.callbacks.delivery.sync import sync_new_records
from mlx_report.cli.arguments import only_run
from mlx_report.runs.labels import parse_tags, update_labels
from mlx_report.runs.run import StoredRun
from mlx_report.utils.formatting import escape_surrogates, escape_unprintable
from mlx_report.utils.system.secrets import Masker
from mlx_report.views.page import refresh_page


def main(args: Namespace) -> int:
    run, masker = only_run(args.path), Masker()
    name, note = (
        text and masker.mask_text(escape_surrogates(text)) for text in (args.name, args.note)
    )
    added, removed = parse_tags(map(masker.mask_text, args.tag or ())), parse_tags(args.untag)
    has_changed = update_labels(run.path, name, note, added, removed)
    if has_changed:
        refresh_page(run.path)
    run = StoredRun(run.path)
    shown = {"Name": run.name, "Tags": ", ".join(run.tags), "Note": run.note}
    for heading, words in shown.items():
        print(escape_unprintable(f"{heading}: {words or '-'}"))
    if has_changed and run.status != "running":
        for line in sync_new_records(run):
            print(line)
    return 0
