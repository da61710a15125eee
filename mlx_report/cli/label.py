"""`mlx_report label`."""

from argparse import Namespace

from mlx_report.callbacks.delivery.sync import sync_new_records
from mlx_report.cli.arguments import load_single_run
from mlx_report.runs.labels import parse_tags, update_labels
from mlx_report.runs.run import StoredRun
from mlx_report.utils.formatting import escape_surrogates, escape_unprintable
from mlx_report.utils.system.secrets import Masker
from mlx_report.views.page import refresh_page


def main(args: Namespace) -> int:
    """Change a run's name, tags and note, print them, and send changes to its trackers."""
    masker = Masker()

    def sanitize(text: str | None) -> str | None:
        return masker.mask_text(escape_surrogates(text)) if text else text

    run = load_single_run(args.path)
    name = sanitize(args.name)
    note = sanitize(args.note)
    added = parse_tags(map(masker.mask_text, args.tag or ()))
    removed = parse_tags(args.untag)
    has_changed = update_labels(run.path, name, note, added, removed)
    if has_changed:
        refresh_page(run.path)
    run = StoredRun(run.path)
    labels = {"Name": run.name, "Tags": ", ".join(run.tags), "Note": run.note}
    for heading, value in labels.items():
        print(escape_unprintable(f"{heading}: {value or '-'}"))
    if has_changed and run.status != "running":
        for line in sync_new_records(run):
            print(line)
    return 0
