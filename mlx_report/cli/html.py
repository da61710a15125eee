"""`mlx_report html`."""

from argparse import Namespace

from ..core.formatting import printable
from ..judge.objectives import judged
from ..views.page import write_page
from .paths import output_file, runs_at


def main(args: Namespace) -> int:
    write_page(
        judged(runs_at(args.paths), args.monitor, args.mode),
        output_file(args.output),
        share=args.share,
    )
    print(printable(args.output))
    return 0
