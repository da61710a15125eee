"""Add our flags to a trainer's parser, and suggest corrections for unknown flags and settings."""

import argparse
import difflib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from mlx_report.utils.messages import UsageError
from mlx_report.utils.system.secrets import MASK
from mlx_report.utils.training_config import Section, TrainingConfig, to_flag, to_setting_name

SECTIONS = [name for name, spec in TrainingConfig.get_specs().items() if spec.type == Section]

# What each setting is called in older mlx-lm, Transformers, PEFT and the other MLX trainers.
_ALIASES = {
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
_SETTING_BY_ALIAS = {alias: name for name, aliases in _ALIASES.items() for alias in aliases.split()}

Flags = dict[str, dict[str, Any]]  # the keywords for `add_argument`, by flag


def describe_unknown_setting(name: str, known_names: Sequence[str]) -> str:
    """Return a warning that `name` is not a setting, with a suggestion if there is one."""
    problem = f"{name!r} is not a setting, and has no effect"
    normalized = name.lower().replace("-", "_")
    suggestion = _SETTING_BY_ALIAS.get(normalized)
    if suggestion is None:
        matches = difflib.get_close_matches(normalized, known_names, n=1, cutoff=0.75)
        if not matches:
            return problem
        suggestion = matches[0]
    *sections, leaf = suggestion.split(".")
    location = f" under {'.'.join(sections)}" if sections else ""
    return f"{problem}; did you mean {leaf!r}{location}?"


def describe_unknown_section_keys(section: str, values: Any) -> Iterator[str]:
    """Yield a warning for each key that mlx-lm ignores in a section such as `lora_parameters`."""
    known_names = TrainingConfig.get_specs()[section].keys
    if not known_names or not isinstance(values, dict):
        return
    unknown_names = [str(name) for name in values if name not in known_names]
    for name in unknown_names:
        if "alpha" in name and section == "lora_parameters":
            yield (
                f"{name} has no effect: mlx-lm ignores it, and uses scale ({values.get('scale')}) "
                "where others use alpha / rank"
            )
        else:
            yield f"in {section}, {describe_unknown_setting(name, known_names)}"


def get_launcher_flags(launcher: str) -> Flags:
    """Return the flags that we add to a launcher command, such as "lora" or "vlm"."""
    return {spec.flag: spec.argparse_kwargs() for spec in TrainingConfig.get_flag_specs(launcher)}


def parse_switch(name: str, value: Any) -> bool:
    """Convert the value of an on/off setting, or raise UsageError if it is not true or false."""
    text = str(value).lower()
    if text not in ("true", "false", "1", "0"):
        raise UsageError(f"{name} must be true or false, not {value!r}")
    return text in ("true", "1")


def _suggest_flag(unknown_flag: str, flags: Collection[str], aliases: Mapping[str, str]) -> str:
    """Return a "did you mean" suffix for an error message, or "" if no flag is similar."""
    name = to_setting_name(unknown_flag)
    setting = aliases.get(name, "")
    section, _, leaf = setting.rpartition(".")
    if section:
        return f"; did you mean {leaf!r} under {section}, in a --config file?"
    if to_flag(setting) in flags:
        return f"; did you mean {to_flag(setting)}?"
    # Compare without the dashes, which would make any two short flags look similar.
    matches = difflib.get_close_matches(name, [to_setting_name(flag) for flag in flags], n=1)
    return f"; did you mean {to_flag(matches[0])}?" if matches else ""


def add_flags(
    parser: argparse.ArgumentParser,
    flags: Flags,
    example: str,
    aliases: Mapping[str, str] = _SETTING_BY_ALIAS,
    *,
    title: str = "mlx-report",
) -> None:
    """Add our flags to a trainer's parser, and make it raise one-line `UsageError`s.

    Args:
        example: A command line for the help text. Its first words become the program's name.
        aliases: Maps the names that other tools use to this trainer's settings, for suggestions.
        title: The heading of these flags in the help text.
    """

    def raise_usage_error(message: str) -> NoReturn:
        # A second URL after --notify is not the value of any flag, but it is still a secret.
        message = re.sub(r"(?<=://)\S+", MASK, message)
        match = re.match(r"unrecognized arguments: (--[\w-]+)", message)
        if match:
            known_flags = [flag for flag in parser._option_string_actions if flag.startswith("--")]
            message += _suggest_flag(match[1], known_flags, aliases)
        raise UsageError(message)

    parser.error = raise_usage_error  # type: ignore[method-assign]
    parser.prog = example.partition(" --")[0]
    parser.epilog = f"example:\n  {example}"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    group = parser.add_argument_group(title)
    group.conflict_handler = "resolve"  # mlx-lm has two of the flags already.
    for flag, keywords in flags.items():
        group.add_argument(flag, default=None, **keywords)
