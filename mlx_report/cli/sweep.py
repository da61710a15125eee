"""`mlx_report sweep`, which takes the launcher's own flags."""

import argparse
import functools
from collections.abc import Callable

from mlx_report.api.sweep import sweep
from mlx_report.cli.arguments import exit_on_sigterm, print_result, to_changed_keywords
from mlx_report.integrations.flags import Flags, add_flags
from mlx_report.integrations.mlx_lm import settings as lora_settings
from mlx_report.utils.messages import warn

EXAMPLE = (
    "mlx_report sweep --model MODEL --data DIR --mask-prompt --learning-rate 1e-5,1e-4,1e-3 "
    "--adapter-path sweep"
)
FLAGS: Flags = {"--json": {"action": "store_true", "help": "Print the result as JSON."}}


def main(argv: list[str]) -> int:
    """Run the sweep, and print its ranking."""
    parser = lora_settings.build_parser()
    numeric = lora_settings.list_numeric_settings()
    for action in parser._actions:
        if action.dest in numeric and action.type in (int, float):
            action.type = functools.partial(_parse_list, action.type)
    add_flags(parser, FLAGS, EXAMPLE, title="sweep options")
    parser.description = (
        "Search for hyperparameters: train several runs, and stop the worse ones early.\n"
        "This command accepts the flags of mlx_report.lora. To try several values of a\n"
        "numeric flag, pass a comma-separated list. With no list, it tries five learning\n"
        "rates. To continue an interrupted sweep, run the same command again."
    )
    args = parser.parse_args(argv)
    try:
        with exit_on_sigterm():
            result = sweep(**to_changed_keywords(args, parser))
    except KeyboardInterrupt:
        warn("interrupted. Run the same command to continue")
        raise
    print_result(result, as_json=args.json)
    return 0


def _parse_list(parse: Callable[[str], float], text: str) -> list[float]:
    try:
        return [parse(item) for item in text.split(",")]
    except ValueError:
        noun = "an integer" if parse is int else "a number"
        raise argparse.ArgumentTypeError(
            f"{text!r} is not {noun}, or a list of them without spaces, such as 1,2"
        ) from None
