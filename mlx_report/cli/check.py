"""`mlx_report check`, which takes the launcher's own flags."""

import argparse

from mlx_report.api.check import check
from mlx_report.cli.arguments import print_result, to_keywords
from mlx_report.integrations.flags import Flags, add_flags
from mlx_report.integrations.mlx_lm import settings as lora_settings

EXAMPLE = "mlx_report check --model MODEL --data rows.csv --mask-prompt --write clean"
FLAGS: Flags = {
    "--write": {
        "metavar": "DIR",
        "help": "Write a folder that trains: converted, without bad rows, and with rows held out.",
    },
    "--prompt-column": {
        "metavar": "NAME",
        "action": "append",
        "help": "Where the prompt is, if its name is not a usual one. Repeat it to join several.",
    },
    "--answer-column": {"metavar": "NAME", "help": "Where the answer is."},
    "--encoding": {
        "metavar": "NAME",
        "help": "With --write: that of the files that are not Unicode, such as shift_jis.",
    },
    "--train-mode": {
        "metavar": "MODE",
        "help": "For `lm-lora`: dpo, orpo or grpo. Pairs need none.",
    },
    "--fit": {
        "action": "store_true",
        "help": "Also measure real steps: whether the run fits the memory, and how long it takes.",
    },
    "--memory-limit": {
        "metavar": "GB",
        "type": float,
        "help": "With --fit (default: Metal's working set, or the free memory if that is less).",
    },
    "--json": {"action": "store_true", "help": "Print JSON."},
}
# The launcher's flags that `check --help` lists. The others are accepted too.
_LISTED_FLAGS = {
    "answer_after",
    "batch_size",
    "config",
    "data",
    "help",
    "mask_prompt",
    "max_seq_length",
    "model",
}


def main(argv: list[str]) -> int:
    """Check the data. Return 1 if something would harm training, or the run does not fit."""
    parser = lora_settings.build_parser()
    for action in parser._actions:
        if action.dest not in _LISTED_FLAGS:
            action.help = argparse.SUPPRESS
    add_flags(parser, FLAGS, EXAMPLE)
    parser.description = (
        "Check training data, in a folder or one file. It takes all the flags of mlx_report.lora."
    )
    args = parser.parse_args(argv)
    changed = {
        name: value
        for name, value in to_keywords(args).items()
        if value != parser.get_default(name)
    }
    result = check(**changed)
    print_result(result, as_json=args.json)
    return 0 if result.ok else 1
