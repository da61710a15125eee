"""`mlx_report check`, which takes the launcher's own flags."""

import argparse

from mlx_report.api.check import check
from mlx_report.cli.arguments import print_result, to_changed_keywords
from mlx_report.integrations.flags import Flags, add_flags
from mlx_report.integrations.mlx_lm import settings as lora_settings

EXAMPLE = "mlx_report check --model MODEL --data rows.csv --mask-prompt --write clean"
FLAGS: Flags = {
    "--write": {
        "metavar": "DIR",
        "help": (
            "Write a copy that is ready for training: converted, without bad rows, and with "
            "held-out rows."
        ),
    },
    "--no-hold-out": {
        "action": "store_true",
        "help": "With --write: train on every row, for facts that each appear once.",
    },
    "--replay": {
        "metavar": "N",
        "type": int,
        "help": "With --write: add the base model's own answers to N prompts, against forgetting.",
    },
    "--replay-prompts": {
        "metavar": "FILE",
        "help": "With --replay: your own prompts, one per line (default: a model-written set).",
    },
    "--prompt-column": {
        "metavar": "NAME",
        "action": "append",
        "help": (
            "Column that holds the prompt. Repeat to join several (default: detected from the "
            "column names)."
        ),
    },
    "--answer-column": {
        "metavar": "NAME",
        "help": "Column that holds the answer (default: detected from the column names).",
    },
    "--encoding": {
        "metavar": "NAME",
        "help": "Encoding of files that are not Unicode, such as shift_jis. Needs --write.",
    },
    "--train-mode": {
        "metavar": "MODE",
        "help": (
            "Check the data for an `lm-lora` mode: dpo, orpo or grpo (default: sft; preference "
            "pairs are detected)."
        ),
    },
    "--fit": {
        "action": "store_true",
        "help": (
            "Also run a few real steps, to measure whether training fits in memory and how long "
            "it takes."
        ),
    },
    "--memory-limit": {
        "metavar": "GB",
        "type": float,
        "help": "Memory limit for --fit (default: Metal's working set, or else the free memory).",
    },
    "--json": {"action": "store_true", "help": "Print the result as JSON."},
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
        elif action.dest == "data":
            action.help = "Data folder, a single data file, or the name of a Hugging Face dataset."
    add_flags(parser, FLAGS, EXAMPLE, title="check options")
    parser.description = (
        "Check training data, in a folder or a single file. Accepts all the flags of "
        "mlx_report.lora."
    )
    args = parser.parse_args(argv)
    result = check(**to_changed_keywords(args, parser))
    print_result(result, as_json=args.json)
    return 0 if result.ok else 1
