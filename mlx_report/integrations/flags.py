"""Our flags on a trainer's parser.

Names that mlx-lm passes over in silence, and the ones that were probably meant.
"""

import argparse
import difflib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from mlx_report.utils.messages import UsageError
from mlx_report.utils.system.secrets import MASK
from mlx_report.utils.training_config import Section, TrainingConfig, to_flag, to_setting_name

SECTIONS = [
    name for name, declared in TrainingConfig.get_specs().items() if declared.type == Section
]

# mlx-lm's own old names, and those of transformers, PEFT and the other MLX trainers.
_OTHER_NAMES = {
    "num_layers": "lora_layers layers",
    "iters": "iterations steps max_steps num_steps num_iters max_iters",
    "epochs": "num_epochs num_train_epochs n_epochs",
    "learning_rate": "lr",
    "batch_size": "per_device_train_batch_size micro_batch_size train_batch_size",
    "grad_accumulation_steps": "gradient_accumulation_steps grad_accum_steps",
    "grad_checkpoint": "gradient_checkpointing",
    "max_seq_length": "max_length seq_length sequence_len max_seq_len",
    "fine_tune_type": "use_dora train_type",
    "mask_prompt": "train_on_completions",
    "adapter_path": "adapter_file output_dir output_path",
    "model": "base_model model_name model_name_or_path",
    "data": "dataset",
    "save_every": "save_steps steps_per_save",
    "steps_per_eval": "eval_steps",
    "steps_per_report": "logging_steps",
    "report_to": "wandb",
    "lora_parameters.rank": "rank r lora_rank lora_r",
    "lora_parameters.scale": "scale alpha lora_alpha",
    "lora_parameters.dropout": "dropout lora_dropout",
    "lora_parameters.keys": "keys target_modules",
    "lr_schedule.warmup": "warmup warmup_steps",
    "lr_schedule.name": "lr_scheduler_type lr_scheduler",
    "optimizer_config.adamw.weight_decay": "weight_decay",
}
MEANT = {other: name for name, others in _OTHER_NAMES.items() for other in others.split()}
Flags = dict[str, dict[str, Any]]  # `add_argument`'s keywords, by flag


def unknown_name(name: str, known: Sequence[str]) -> str:
    plain = name.lower().replace("-", "_")
    meant = MEANT.get(plain) or next(iter(difflib.get_close_matches(plain, known, 1, 0.75)), None)
    problem = f"{name!r} is not a setting, and has no effect"
    if meant is None:
        return problem
    *sections, leaf = meant.split(".")
    under = f" under {'.'.join(sections)}" if sections else ""
    return f"{problem}; did you mean {leaf!r}{under}?"


def unknown_in_section(section: str, values: Any) -> Iterator[str]:
    known = TrainingConfig.get_specs()[section].keys
    if not known or not isinstance(values, dict):
        return
    for name in (str(name) for name in values if name not in known):
        if "alpha" in name and section == "lora_parameters":
            yield (
                f"{name} has no effect: mlx-lm ignores it, and uses scale ({values.get('scale')}) "
                "where others use alpha / rank"
            )
        else:
            yield f"in {section}, {unknown_name(name, known)}"


def flags_of(launcher: str) -> Flags:
    return {
        declared.flag: declared.argparse_kwargs()
        for declared in TrainingConfig.get_flag_specs(launcher)
    }


def _hint(unknown: str, flags: Collection[str], other_names: Mapping[str, str]) -> str:
    meant = other_names.get(to_setting_name(unknown), "")
    section, _, leaf = meant.rpartition(".")
    if section:
        return f"; did you mean {leaf!r} under {section}, in a --config file?"
    if to_flag(meant) in flags:
        return f"; did you mean {to_flag(meant)}?"
    # Without the dashes, which would make any two short flags alike.
    near = difflib.get_close_matches(
        to_setting_name(unknown), [to_setting_name(flag) for flag in flags], 1
    )
    return f"; did you mean {to_flag(near[0])}?" if near else ""


def add_flags(
    parser: argparse.ArgumentParser,
    flags: Flags,
    example: str,
    other_names: Mapping[str, str] = MEANT,
) -> None:
    """Make a trainer's parser ours: our flags, our name, and errors of one line.

    `other_names` has the trainer's settings by what people call them elsewhere.
    """

    def fail(message: str) -> NoReturn:
        # A second URL after --notify is no flag's value, and yet a secret.
        message = re.sub(r"(?<=://)\S+", MASK, message)
        if unknown := re.match(r"unrecognized arguments: (--[\w-]+)", message):
            known = [flag for flag in parser._option_string_actions if flag.startswith("--")]
            message += _hint(unknown[1], known, other_names)
        raise UsageError(message)

    parser.error = fail  # type: ignore[method-assign]
    parser.prog = example.partition(" --")[0]
    parser.epilog = f"example:\n  {example}"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    group = parser.add_argument_group("mlx-report")
    group.conflict_handler = "resolve"  # mlx-lm has two of the flags already.
    for flag, keywords in flags.items():
        group.add_argument(flag, default=None, **keywords)
