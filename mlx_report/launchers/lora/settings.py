"""Flags and YAML, merged as mlx-lm merges them and checked before anything loads."""

import argparse
import difflib
import hashlib
import math
import re
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

from ...core.messages import UsageError, notify
from ...core.ranks import get_world_size
from ...core.text_files import decode
from ..common import REPORTING, Options, add_options
from . import insides

EXAMPLE = "mlx_report.lora --model MODEL --train --data DIR --report-to tensorboard --early-stop 3"

PROTECTIONS: Options = {
    "--resume": {
        "action": "store_true",
        "help": "Continue exactly from the newest checkpoint under the adapter path.",
    },
    "--no-keep-best": {
        "action": "store_true",
        "help": "Do not keep the weights of the lowest validation loss.",
    },
    "--early-stop": {
        "type": int,
        "metavar": "N",
        "help": "Stop after N validations without improvement. Implies --fixed-validation.",
    },
    "--max-minutes": {"type": float, "metavar": "M", "help": "Stop after M minutes of training."},
    "--fixed-validation": {
        "action": "store_true",
        "help": "Validate on the same subset each time.",
    },
    "--sample-prompt": {
        "action": "append",
        "metavar": "TEXT",
        "help": "Log a generation from this prompt at each validation. Repeatable.",
    },
    "--sample-max-tokens": {
        "type": int,
        "metavar": "N",
        "help": "The most tokens in a sample (default: 100).",
    },
}

_POSITIVE = (
    *("batch_size", "steps_per_report", "steps_per_eval", "save_every", "max_seq_length"),
    *("grad_accumulation_steps", "early_stop", "max_minutes", "sample_max_tokens"),
)
_SECTIONS = ("lora_parameters", "lr_schedule", "optimizer_config")
_DATA_KEYS = ("hf_dataset", "prompt_feature", "text_feature", "completion_feature", "chat_feature")


def destination(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def parse(argv: list[str]) -> argparse.Namespace:
    parser = insides.build_parser()
    add_options(parser, REPORTING | PROTECTIONS, EXAMPLE)
    settings = vars(parser.parse_args(argv))
    defaults = insides.defaults()
    from_file = _read_yaml(settings["config"], parser, defaults) if settings["config"] else {}
    for source in (from_file, defaults):
        settings |= {key: value for key, value in source.items() if settings.get(key) is None}
    args = argparse.Namespace(**settings)
    args.fixed_validation = bool(args.fixed_validation or args.early_stop)
    if args.adapter_path.startswith("~"):  # No shell has seen it, if it came from YAML.
        args.adapter_path = str(Path(args.adapter_path).expanduser())
    _check_numbers(args)
    _check_paths(args)
    _check_sections(args)
    return args


def _read_yaml(name: str, parser: argparse.ArgumentParser, defaults: dict[str, Any]) -> Any:
    import yaml

    try:
        text = decode(Path(name).read_bytes()).replace("\xa0", " ").rstrip("\x1a\0")
        settings = yaml.load(text, insides.yaml_loader()) or {}
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from error
    except yaml.YAMLError as error:
        problem = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise UsageError(f"{name} is not valid YAML: {problem[:300]}") from error
    if not isinstance(settings, dict) or not all(isinstance(key, str) for key in settings):
        raise UsageError(f"{name} must hold lines of `key: value`")
    actions = {action.dest: action for action in parser._actions}
    known = [*actions, *defaults, *_DATA_KEYS]
    for key, value in settings.items():
        if key in actions and value is not None:
            settings[key] = _as_flag_would(actions[key], value, name)
        elif key in _SECTIONS:
            settings[key] = _with_numbers(value)
        elif key not in known:
            close = difflib.get_close_matches(key.lower(), known, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            notify(f"{name}: {key!r} is not a setting, and has no effect{hint}")
    return settings


def _with_numbers(value: Any) -> Any:
    """Read numbers that were saved in quotes."""
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"-?\d+(\.\d*)?([eE][-+]?\d+)?", value):
        return int(value) if value.isdecimal() else float(value)
    return value


def _as_flag_would(action: argparse.Action, value: Any, file: str) -> Any:
    """Give a YAML value the checks and the type that its flag would."""
    if action.dest in ("report_to", "sample_prompt"):
        return [str(item) for item in (value if isinstance(value, list) else [value])]
    problem = UsageError(f"{file}: {action.dest} cannot be {value!r}")
    if action.nargs == 0:
        if str(value).lower() not in ("true", "false", "1", "0"):
            raise problem
        return str(value).lower() in ("true", "1")
    if isinstance(value, dict | list | bool):
        raise problem
    if action.type is int and isinstance(value, float) and value.is_integer():
        value = int(value)
    try:
        value = action.type(str(value)) if callable(action.type) else str(value)
    except (ValueError, argparse.ArgumentTypeError) as error:
        raise problem from error
    if action.choices and str(value).lower() not in action.choices:
        raise UsageError(f"{problem}; choose from {', '.join(action.choices)}")
    return value.lower() if action.choices else value


def _check_numbers(args: argparse.Namespace) -> None:
    def refuse(name: str, rule: str) -> UsageError:
        return UsageError(f"--{name.replace('_', '-')} must be {rule}, not {getattr(args, name)}")

    if not (args.train or args.test):
        raise UsageError("give --train, --test or both")
    for name in _POSITIVE:
        if (value := getattr(args, name, None)) is not None and not value > 0:
            raise refuse(name, "above 0")
    for name in ("val_batches", "test_batches"):
        if getattr(args, name) < -1 or (name == "test_batches" and not args.test_batches):
            raise refuse(name, "a count, or -1 for all")
    for name in ("iters", "learning_rate"):
        if not 0 <= getattr(args, name) < math.inf:
            raise refuse(name, "0 or more")
    if not 0 <= args.seed < 2**32:
        raise refuse("seed", f"from 0 to {2**32 - 1}")
    if args.batch_size % get_world_size():
        raise refuse("batch_size", f"a multiple of the {get_world_size()} ranks")
    if args.resume and not args.train:
        raise UsageError("--resume needs --train")


def _check_paths(args: argparse.Namespace) -> None:
    local_data = not getattr(args, "hf_dataset", None)
    for flag, value in [("--model", args.model), ("--data", args.data)][: 1 + local_data]:
        # What is not on disk is taken for a Hugging Face name, which has the form owner/name.
        if not Path(value).exists() and not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", value):
            raise UsageError(f"{flag} {value} does not exist")
    if not (local_data and Path(args.data).exists()):
        if find_spec("datasets") is None:
            raise UsageError(
                f"--data {args.data} is not on disk, and Hugging Face data needs: "
                "pip install datasets"
            )
    else:
        needed = {"train": args.train, "valid": args.train and args.early_stop, "test": args.test}
        for split in (split for split, wanted in needed.items() if wanted):
            path = Path(args.data) / f"{split}.jsonl"
            if not path.is_file():
                raise UsageError(f"--data {args.data} is not a folder with a {split}.jsonl")
            with path.open("rb") as file:
                check_size(split, len([*islice(file, args.batch_size)]), args)
    if args.resume_adapter_file and not Path(args.resume_adapter_file).is_file():
        raise UsageError(f"--resume-adapter-file {args.resume_adapter_file} is not a file")
    if not args.train and args.adapter_path and not Path(args.adapter_path).is_dir():
        raise UsageError(
            f"--adapter-path {args.adapter_path} does not exist; to test the base model, pass ''"
        )


def check_size(split: str, examples: int, args: argparse.Namespace) -> None:
    if 0 < examples < args.batch_size and (split != "valid" or args.val_batches):
        raise UsageError(
            f"the {split} set has {examples} examples, fewer than --batch-size {args.batch_size}"
        )


def _check_sections(args: argparse.Namespace) -> None:
    """The YAML-only settings, which mlx-lm would trip over only after loading the model."""
    import mlx.optimizers

    needed = {"lr_schedule": ("name", "arguments")} if args.lr_schedule else {}
    if args.train and args.fine_tune_type != "full":
        needed["lora_parameters"] = ("rank", "scale", "dropout")  # type: ignore[assignment]
    for section, keys in needed.items():
        value = getattr(args, section)
        if lacking := [key for key in keys if not isinstance(value, dict) or key not in value]:
            raise UsageError(f"{section} lacks {' and '.join(lacking)}")
    if args.lr_schedule and not hasattr(mlx.optimizers.schedulers, str(args.lr_schedule["name"])):
        raise UsageError(f"lr_schedule: MLX has no schedule named {args.lr_schedule['name']!r}")


def data_fingerprints(args: argparse.Namespace) -> dict[str, str]:
    """Hashes of local data, which tell edited files from moved ones."""
    fingerprints = {}
    for split in () if getattr(args, "hf_dataset", None) else ("train", "valid"):
        path = Path(args.data) / f"{split}.jsonl"
        if path.is_file():
            with path.open("rb") as file:
                fingerprints[split] = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return fingerprints
