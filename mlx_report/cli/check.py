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
            "Write a clean copy to this new folder. The copy is in mlx-lm's format, excludes bad "
            "rows, and is split into train, valid and test sets."
        ),
    },
    "--no-hold-out": {
        "action": "store_true",
        "help": (
            "With --write: put every row into the training set. Use this to teach facts that "
            "each appear in only one row."
        ),
    },
    "--replay": {
        "metavar": "N",
        "type": int,
        "help": (
            "With --write: add N training rows that contain the base model's own answers to "
            "general prompts. This reduces catastrophic forgetting."
        ),
    },
    "--replay-prompts": {
        "metavar": "FILE",
        "help": (
            "With --replay: a file with one prompt per line, as plain text or as a JSON row with "
            "'prompt', 'text' or 'messages' (default: built-in prompts, written by a model)."
        ),
    },
    "--prompt-column": {
        "metavar": "NAME",
        "action": "append",
        "help": (
            "Name of the prompt column, or its number in a table with no header. Repeat the flag "
            "to join several columns (default: detected from the column names)."
        ),
    },
    "--answer-column": {
        "metavar": "NAME",
        "help": "Name or number of the answer column (default: detected from the column names).",
    },
    "--encoding": {
        "metavar": "NAME",
        "help": "With --write: the encoding of files that are not Unicode, such as cp1252 or gbk.",
    },
    "--train-mode": {
        "metavar": "MODE",
        "help": (
            "Training mode that the data is for: sft, dpo, orpo or grpo (default: dpo for "
            "preference pairs, and otherwise sft)."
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
        "help": (
            "With --fit: the memory available for training (default: Metal's recommended "
            "working set, or the free memory on a machine without Metal)."
        ),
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
            action.help = (
                "Data folder, Hugging Face dataset, or a single file: JSONL, JSON, CSV, TSV, "
                "Parquet, xlsx, text or Markdown."
            )
    add_flags(parser, FLAGS, EXAMPLE, title="check options")
    parser.description = (
        "Check training data, and report problems by file and line. Pass the flags that\n"
        "you will train with: this command accepts every flag of mlx_report.lora.\n"
        "The exit code is 1 if a problem would harm training."
    )
    args = parser.parse_args(argv)
    result = check(**to_changed_keywords(args, parser))
    print_result(result, as_json=args.json)
    return 0 if result.ok else 1
