"""`mlx_report check`, which takes the launcher's own flags."""

import argparse
import math
from pathlib import Path
from typing import Any

from ..core.messages import UsageError
from ..core.settings import name_of
from ..data.check import CheckOptions, check
from ..system.awake import staying_awake
from ..system.secrets import Masker
from ..train.fit.fit import fit
from ..trainers.flags import Flags, add_flags
from ..trainers.mlx_lm import settings as lora_settings
from ..trainers.mlx_lm.yaml_settings import read_yaml
from ..views import as_json
from ..views import check as view
from ..views import fit as fit_view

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
    "--train-mode": {"metavar": "MODE", "help": "For `lm-lora`: dpo, orpo or grpo. Pairs need none."},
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
_IN_HELP = {"help", "model", "data", "mask_prompt", "max_seq_length", "batch_size", "config"}
_IN_HELP |= {"answer_after"}


def main(argv: list[str]) -> int:
    """Exits with 1 if something would harm training, or it does not fit."""
    parser = lora_settings.build_parser()
    for action in parser._actions:
        action.help = action.help if action.dest in _IN_HELP else argparse.SUPPRESS
    add_flags(parser, FLAGS, EXAMPLE)
    parser.description = (
        "Check training data, in a folder or one file. It takes all the flags of mlx_report.lora."
    )
    given = vars(parser.parse_args(argv))
    _require_model_and_data(given)
    own = {name: given.pop(name) for name in map(name_of, FLAGS)}
    if own["encoding"] is not None:
        _check_encoding(own["encoding"], own["write"])
    if own["memory_limit"] is not None and not (own["fit"] and 0 < own["memory_limit"] < math.inf):
        raise UsageError("--memory-limit takes a number of GB above 0, and needs --fit")
    settings = lora_settings.completed(
        given | {"train": True, "test": False}, lora_settings.build_parser()
    )
    options = CheckOptions(
        write=Path(own["write"]) if own["write"] else None,
        encoding=own["encoding"],
        prompt_columns=own["prompt_column"] or (),
        answer_column=own["answer_column"],
        command=Masker(given).command(["mlx_report", "check", *argv]),
    )
    checked = check(settings, options)
    if not own["json"]:
        view.show_check(checked, settings.max_seq_length)
        if checked.copy is not None:
            view.show_copy(own["write"], checked.copy, checked.train_mode, is_masked=bool(settings.mask_prompt))
    has_no_copy = options.write is not None and checked.copy is None
    is_unreadable = has_no_copy or any(
        p.kind == "needs_conversion" for p in checked.report.problems
    )
    found = None
    if own["fit"] and not is_unreadable:
        trained = settings.changed(data=own["write"], hf_dataset=None) if checked.copy else settings
        with staying_awake():
            found = fit(trained, own["memory_limit"])
    if own["json"]:
        print(as_json.dumps(view.as_json(checked) | {"fit": found and fit_view.as_json(found)}))
    elif found:
        fit_view.show_fit(found)
    harms = any(problem.harms for problem in checked.report.problems)
    return int(has_no_copy or harms or (found is not None and not found.fits))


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
