"""`mlx_report check`, which takes the launcher's own flags."""

import argparse
from pathlib import Path
from typing import Any

from ..core.messages import UsageError
from ..data.check import check
from ..trainers.flags import Flags, add_flags
from ..trainers.mlx_lm import settings as lora_settings
from ..trainers.mlx_lm.yaml_settings import read_yaml
from ..views import as_json
from ..views import check as view

EXAMPLE = "mlx_report check --model MODEL --data DIR --mask-prompt --write clean"
FLAGS: Flags = {
    "--write": {
        "metavar": "DIR",
        "help": "Write a copy without the bad rows, with a validation set if there is none.",
    },
    "--encoding": {
        "metavar": "NAME",
        "help": "With --write: that of the files that are not Unicode, such as shift_jis.",
    },
    "--json": {"action": "store_true", "help": "Print JSON."},
}
_IN_HELP = {"help", "model", "data", "mask_prompt", "max_seq_length", "batch_size", "config"}


def main(argv: list[str]) -> int:
    """Exits with 1 if something would harm training."""
    parser = lora_settings.build_parser()
    for action in parser._actions:
        action.help = action.help if action.dest in _IN_HELP else argparse.SUPPRESS
    add_flags(parser, FLAGS, EXAMPLE)
    parser.description = "Check training data. It takes all the flags of mlx_report.lora."
    given = vars(parser.parse_args(argv))
    _require_model_and_data(given)
    write_to, wants_json, encoding = given.pop("write"), given.pop("json"), given.pop("encoding")
    if encoding is not None:
        _check_encoding(encoding, write_to)
    settings = lora_settings.completed(
        given | {"train": True, "test": False}, lora_settings.build_parser()
    )
    checked = check(settings, write_to and Path(write_to), encoding)
    if wants_json:
        print(as_json.dumps(view.as_json(checked.report, checked.written)))
    else:
        limit = settings.max_seq_length
        view.show_check(checked.report, limit, is_copied=checked.written is not None)
        if checked.written is not None:
            view.show_copy(write_to, checked.written)
    return int(any(problem.harms for problem in checked.report.problems))


def _check_encoding(name: str, write_to: str | None) -> None:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise UsageError(
            f"--encoding {name} is unknown. Some names are cp1252, mac_roman, shift_jis and gbk"
        ) from None
    if write_to is None:
        raise UsageError("--encoding needs --write DIR, since training reads only Unicode files")


def _require_model_and_data(given: dict[str, Any]) -> None:
    """mlx-lm's defaults for both are on the Hub, and are nobody's own."""
    from_file = read_yaml(given["config"]) if given["config"] else {}
    named = {name for source in (given, from_file) for name, value in source.items() if value}
    if "model" not in named or not named & {"data", "hf_dataset"}:
        raise UsageError("check needs --model and --data, or a --config that names them")
