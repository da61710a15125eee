"""The typed settings of a training job.

Each setting is declared once, as a field of `TrainingConfig`, with its flag, help text and roles.
Subclasses add the settings that only one trainer has. They are here so that a run can be read
without that trainer installed.
"""

# A boolean that is passed to `setting` is a default value, and not a switch.
# ruff: noqa: FBT003

import contextlib
import dataclasses
import enum
import functools
import re
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import msgspec

from mlx_report.utils.metrics import Mode, TrainingMode


class Role(enum.Flag):
    """How the commands that read a run treat a setting."""

    NONE = 0
    # It names or locates a run, and does not count as a difference between two runs.
    LABEL = enum.auto()
    # It changes what is reported and saved, but not the trained weights.
    MONITORING = enum.auto()
    # It must not change on resume, because a checkpoint would then mean something else.
    FIXED = enum.auto()
    # It must not change on resume, unless the trainer can score its best weights again.
    VALIDATION = enum.auto()
    # It applies only to the first start, and a resume ignores it.
    FIRST_START = enum.auto()
    # It determines the held-out rows or their tokens.
    EXAMPLES = enum.auto()
    # It is a path, which may be relative to the folder where the run began.
    PATH = enum.auto()
    # An exported adapter needs it in order to be loaded or scored.
    LOADING = enum.auto()
    # It goes on a model card, and its text values may appear on a shared page.
    PUBLIC = enum.auto()
    # It needs our control of the training loop, so a trainer that runs on its own cannot honour it.
    PROTECTION = enum.auto()


@dataclass(frozen=True)
class SettingSpec:
    """The declaration of one field of a `TrainingConfig`.

    Attributes:
        roles: How commands treat the setting.
        help: The help text of the flag that we add. Settings without it belong to a trainer.
        metavar: The placeholder for the value in the help text.
        launcher: The only launcher that has the flag, or None if all do.
        keys: The keys that are allowed, if the setting is a nested section.
        tokens: Set if the setting determines which tokens a loss is computed on. It is the phrase
            for what differs between two runs that disagree on it, such as "maximum lengths".
        name: The name of the field.
        type: The type annotation of the field.
    """

    roles: Role = Role.NONE
    help: str | None = None
    metavar: str | None = None
    launcher: str | None = None
    keys: tuple[str, ...] = ()
    tokens: str | None = None
    name: str = ""
    type: Any = Any

    @property
    def flag(self) -> str:
        return to_flag(self.name)

    def argparse_kwargs(self) -> dict[str, Any]:
        """Return the keyword arguments for `add_argument`, according to the field's type."""
        value_type = self.type
        if typing.get_origin(value_type) in (types.UnionType, typing.Union):
            value_type = typing.get_args(value_type)[0]
        if value_type is bool:
            return {"action": "store_true", "help": self.help}
        kwargs: dict[str, Any] = {"metavar": self.metavar, "help": self.help}
        if typing.get_origin(value_type) is list:
            kwargs["action"] = "append"
        elif typing.get_origin(value_type) is typing.Literal:
            kwargs["choices"] = typing.get_args(value_type)
        elif value_type in (int, float):
            kwargs["type"] = value_type
        return kwargs


def setting(default: Any, roles: Role = Role.NONE, **spec: Any) -> Any:
    """Declare a field of a `TrainingConfig`.

    Args:
        default: The value of the field when the setting was not given.
        roles: How commands treat the setting.
        **spec: Other attributes of its `SettingSpec`.
    """
    return dataclasses.field(default=default, metadata={"setting": SettingSpec(roles, **spec)})


def to_flag(name: str) -> str:
    """Convert a setting's name to its flag: `batch_size` becomes `--batch-size`."""
    return f"--{name.replace('_', '-')}"


def to_setting_name(flag: str) -> str:
    """Convert a flag to its setting's name: `--batch-size` becomes `batch_size`."""
    return flag.removeprefix("--").replace("-", "_")


def to_cli_args(values: Mapping[str, Any]) -> list[str]:
    """Convert settings to command-line arguments.

    A list repeats its flag, True gives a flag without a value, and None and False are omitted.
    """
    arguments: list[str] = []
    for name, value in values.items():
        items = value if isinstance(value, list) else [value]
        for item in items:
            if item is True:
                arguments.append(to_flag(name))
            elif item is not None and item is not False:
                arguments += [to_flag(name), str(item)]
    return arguments


_DATA_ROLES = Role.FIXED | Role.EXAMPLES
_ADAPTER_ROLES = Role.FIXED | Role.LOADING | Role.PUBLIC
_TOKEN_ROLES = _DATA_ROLES | Role.LOADING | Role.PUBLIC
_SAMPLE_ROLES = Role.MONITORING | Role.PROTECTION

Section = dict[str, Any] | None  # nested settings, such as `lora_parameters`
REWARD_SCORER = "reward"
# By the value of the trainer's `--train-mode`.
_TRAINING_MODES: dict[str | None, TrainingMode] = {
    **dict.fromkeys((None, "sft"), "answers"),
    **dict.fromkeys(("dpo", "orpo", "cpo", "dsla"), "pairs"),
    **dict.fromkeys(("grpo", "klpo"), "reward"),
}


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The settings of a training job, with a typed field for each one that this package reads.

    Attributes:
        output_flag: The trainer's flag for the output folder.
        saves_for_mlx_lm: Whether mlx-lm can load the adapters that the trainer saves.
        values: Every setting as it was given, including those that have no field.
    """

    output_flag: ClassVar[str] = "--adapter-path"
    saves_for_mlx_lm: ClassVar[bool] = True

    values: dict[str, Any]

    # The flags that we add

    report_to: Any = setting(
        None,
        Role.MONITORING,
        metavar="NAMES",
        help=(
            "Comma-separated trackers: tensorboard, wandb, swanlab, mlflow, trackio (default: "
            "none)."
        ),
    )
    project_name: str | None = setting(
        None, Role.MONITORING, metavar="NAME", help="Project name in the trackers."
    )
    run_name: str | None = setting(
        None,
        Role.LABEL,
        metavar="NAME",
        help="Name of the run (default: the name of the adapter folder).",
    )
    tag: list[str] | None = setting(
        None, Role.LABEL, help="Tag for finding the run later. Repeatable."
    )
    group: str | None = setting(
        None, Role.LABEL, metavar="NAME", help="Group of related runs in the trackers."
    )
    job_type: str | None = setting(
        None, Role.LABEL, metavar="NAME", help="Type of the run within its group, such as train."
    )
    entity: str | None = setting(
        None, Role.LABEL, metavar="NAME", help="W&B user or team, or SwanLab workspace."
    )
    notes: str | None = setting(None, Role.LABEL, metavar="TEXT", help="Description of the run.")
    notify: list[str] | None = setting(
        None,
        Role.LABEL,
        metavar="TARGET",
        help=(
            "Send a notification when the run ends, crashes or stalls: desktop, or an apprise "
            "URL. Repeatable."
        ),
    )
    no_system_metrics: bool = setting(
        False, Role.MONITORING, help="Do not log system metrics, such as memory and GPU use."
    )
    resume: bool = setting(
        False,
        Role.LABEL | Role.PROTECTION,
        help="Resume the run whose weights are in the adapter folder.",
    )
    monitor: str | None = setting(
        None,
        metavar="KEY",
        help=(
            "Metric that selects the best weights (default: the validation metric of the training "
            "mode)."
        ),
    )
    mode: Mode | None = setting(
        None,
        help=(
            "Whether a lower or a higher --monitor value is better (default: inferred from its "
            "name)."
        ),
    )
    no_keep_best: bool = setting(False, Role.MONITORING, help="Do not save the best weights.")
    no_checkpoints: bool = setting(
        False,
        Role.MONITORING,
        help=(
            "Do not save optimizer state. This uses less disk space, but the run cannot be resumed."
        ),
    )
    early_stop: int | None = setting(
        None,
        Role.PROTECTION,
        metavar="N",
        help="Stop after N validations without improvement (default: no early stopping).",
    )
    max_minutes: float | None = setting(
        None,
        Role.PROTECTION,
        metavar="M",
        help="Stop after M minutes of training, counted from each resume (default: no time limit).",
    )
    stop_at: int | None = setting(
        None,
        Role.LABEL | Role.FIRST_START | Role.PROTECTION,
        launcher="lora",
        metavar="STEP",
        help="Pause after this step. Unlike a smaller --iters, --resume then continues exactly.",
    )
    allow_sleep: bool = setting(
        False, Role.MONITORING, help="Let the Mac sleep during training (default: keep it awake)."
    )
    epochs: float | None = setting(
        None,
        launcher="lora",
        metavar="N",
        help="Train for N passes over the data, instead of --iters steps.",
    )
    stock_validation: bool = setting(
        False,
        Role.MONITORING,
        launcher="lora",
        help=(
            "Validate on random batches, as plain mlx-lm does; with --early-stop, they are drawn "
            "once (default: the same examples every time)."
        ),
    )
    answer_after: str | None = setting(
        None,
        Role.EXAMPLES | Role.FIXED,
        launcher="lora",
        metavar="TEXT",
        help=(
            "Text that comes just before the answer in text rows, or '' if they have no answer "
            "(default: detected)."
        ),
    )
    scorer: str | None = setting(
        None,
        Role.FIXED | Role.PROTECTION,
        launcher="lora",
        metavar="NAME",
        help=(
            "Score generated answers at each validation, and select the best weights by that "
            "score: auto, label, number, json, tools, sql, text, chrf, exact, or FILE.py:FUNCTION."
        ),
    )
    scorer_checksum: int | None = setting(None, Role.FIXED)  # of the scorer's file
    shots: int | None = setting(
        None,
        Role.MONITORING,
        launcher="lora",
        metavar="N",
        help="Number of examples in the few-shot baseline's prompt (default: 8, or one per label).",
    )
    instruction: str | None = setting(
        None,
        Role.MONITORING,
        launcher="lora",
        metavar="TEXT",
        help="Instruction to add to the few-shot baseline's prompt.",
    )
    chat_template_config: str | None = setting(
        None,
        Role.MONITORING,
        launcher="lora",
        metavar="JSON",
        help="Chat template options for generation (default: format prompts as in training).",
    )
    sample_prompt: list[str] | None = setting(
        None,
        _SAMPLE_ROLES,
        launcher="lora",
        metavar="TEXT",
        help="Generate from this prompt at each validation, and log the output. Repeatable.",
    )
    sample_rows: int | None = setting(
        None,
        _SAMPLE_ROLES,
        launcher="lora",
        metavar="N",
        help="Also log generations for N validation rows, with their expected answers.",
    )
    sample_max_tokens: int = setting(
        100,
        Role.MONITORING,
        launcher="lora",
        metavar="N",
        help="Maximum tokens to generate per sample (default: 100).",
    )

    # The model and the data

    model: str = setting("", _DATA_ROLES | Role.PATH)
    data: str = setting("", _DATA_ROLES | Role.PATH)
    dataset: Any = setting(None, Role.FIXED)
    hf_dataset: Any = setting(None, _DATA_ROLES)
    data_fingerprint: dict[str, str] | None = setting(None, Role.FIXED)
    prompt_feature: str | None = setting(None, _DATA_ROLES)
    completion_feature: str | None = setting(None, _DATA_ROLES)
    text_feature: str | None = setting(None, _DATA_ROLES)
    chat_feature: str | None = setting(None, _DATA_ROLES)
    trust_remote_code: bool = setting(False)

    # The training

    fine_tune_type: str | None = setting(None, _ADAPTER_ROLES)
    train_type: str | None = setting(None, Role.FIXED | Role.PUBLIC)
    train_mode: str | None = setting(None, Role.FIXED | Role.PUBLIC, tokens="objectives")
    algorithm: str | None = setting(None, Role.FIXED | Role.PUBLIC, tokens="objectives")
    num_layers: int | None = setting(None, _ADAPTER_ROLES)
    lora_parameters: Section = setting(
        None, _ADAPTER_ROLES, keys=("rank", "scale", "dropout", "keys")
    )
    iters: int = setting(0, Role.PUBLIC)
    batch_size: int = setting(0, Role.FIXED | Role.PUBLIC)
    grad_accumulation_steps: int = setting(1, Role.FIXED | Role.PUBLIC)
    learning_rate: float = setting(0.0, Role.PUBLIC)
    lr_schedule: Section = setting(
        None, Role.PUBLIC, keys=("name", "arguments", "warmup", "warmup_init")
    )
    optimizer: str = setting("", Role.FIXED | Role.PUBLIC)
    optimizer_config: Section = setting(None, Role.PUBLIC)
    max_seq_length: int = setting(0, _TOKEN_ROLES, tokens="maximum lengths")
    mask_prompt: bool | None = setting(None, _TOKEN_ROLES, tokens="prompt masking")
    train_on_completions: bool = setting(False, Role.FIXED, tokens="prompt masking")
    seed: int | None = setting(None, Role.FIXED | Role.PUBLIC)
    resume_adapter_file: str | None = setting(None, Role.FIRST_START)
    grad_checkpoint: bool = setting(False, Role.MONITORING)

    # The trainer's schedule and files

    train: bool = setting(False)
    test: bool = setting(False, Role.MONITORING)
    val_batches: int = setting(0, Role.MONITORING | Role.VALIDATION)
    test_batches: int = setting(0, Role.MONITORING)
    steps_per_report: int = setting(0, Role.MONITORING)
    steps_per_eval: int = setting(0, Role.MONITORING)
    save_every: int = setting(0, Role.MONITORING)
    config: str | None = setting(None, Role.LABEL | Role.FIRST_START)
    adapter_path: str = setting("", Role.LABEL)
    adapter_file: str = setting("", Role.LABEL)
    output_path: str = setting("", Role.LABEL)

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Create a config from settings by name.

        A stored config can hold anything, so a value of the wrong type counts as not given.
        """
        typed_values = {}
        for name, spec in cls.get_specs().items():
            if values.get(name) is not None:
                with contextlib.suppress(msgspec.ValidationError):
                    typed_values[name] = msgspec.convert(values[name], spec.type)
        return cls(values=dict(values), **typed_values)

    @property
    def known_steps(self) -> int | None:
        """The number of steps, or None if the trainer computes it only after loading the data."""
        if self.values.get("iters") is None or self.epochs:
            return None
        return self.iters

    @property
    def steps_between_saves(self) -> int:
        return self.save_every

    @property
    def steps_per_update(self) -> int:
        """The number of gradient accumulation steps in each optimizer update."""
        return self.grad_accumulation_steps

    @property
    def training_mode(self) -> TrainingMode | None:
        """What the model is trained on, or None if the method's rows cannot evaluate it."""
        return _TRAINING_MODES.get(self.train_mode)

    @property
    def custom_scorer(self) -> str | None:
        """The `--scorer` value that runs the user's scorer or reward file, if training used one."""
        if self.training_mode == "reward" and self.values.get("reward_functions_file"):
            return REWARD_SCORER
        if self.scorer and ":" in self.scorer:
            return self.scorer
        return None

    @property
    def quantizes_base_model(self) -> bool:
        """Whether the base model is quantized on loading, and so differs from that on disk."""
        return False

    def with_changes(self, **changes: Any) -> Self:
        """Return a copy with some settings replaced."""
        return self.from_values(self.values | changes)

    @classmethod
    @functools.cache
    def get_specs(cls) -> dict[str, SettingSpec]:
        """Return the declaration of every setting, by name."""
        specs = {}
        for field in dataclasses.fields(cls):
            spec = field.metadata.get("setting")
            if spec is not None:
                specs[field.name] = dataclasses.replace(spec, name=field.name, type=field.type)
        return specs

    @classmethod
    def get_flag_specs(cls, launcher: str) -> list[SettingSpec]:
        """Return the declarations of the flags that we add to a launcher's trainer."""
        specs = cls.get_specs().values()
        return [spec for spec in specs if spec.help and spec.launcher in (None, launcher)]

    @classmethod
    def names_with_role(cls, roles: Role) -> list[str]:
        """Return the names of the settings that have any of the roles."""
        return [name for name, spec in cls.get_specs().items() if spec.roles & roles]

    def values_with_role(self, roles: Role) -> dict[str, Any]:
        """Return the settings that were given and have any of the roles."""
        names = self.names_with_role(roles)
        return {name: self.values[name] for name in names if self.values.get(name) is not None}


@dataclass(frozen=True, kw_only=True)
class LmLoraTrainingConfig(TrainingConfig):
    """The training config of mlx-lm-lora."""

    gradient_accumulation_steps: int = setting(1, Role.FIXED)
    beta: float | None = setting(None, Role.VALIDATION, tokens="objectives")
    reference_model_path: str | None = setting(None, Role.VALIDATION | Role.PATH)
    reward_functions_file: str | None = setting(None, Role.PATH)
    reward_functions: str | None = setting(None, Role.VALIDATION)
    reward_weights: str | None = setting(None, Role.VALIDATION)
    max_completion_length: int = setting(512, Role.VALIDATION)
    load_in_4bits: bool = setting(False, Role.FIXED)
    load_in_6bits: bool = setting(False, Role.FIXED)
    load_in_8bits: bool = setting(False, Role.FIXED)
    load_in_mxfp4: bool = setting(False, Role.FIXED)

    @property
    def steps_per_update(self) -> int:
        return self.gradient_accumulation_steps

    @property
    def quantizes_base_model(self) -> bool:
        return self.load_in_4bits or self.load_in_6bits or self.load_in_8bits or self.load_in_mxfp4


@dataclass(frozen=True, kw_only=True)
class VlmTrainingConfig(TrainingConfig):
    """The training config of mlx-vlm."""

    output_flag = "--output-path"
    saves_for_mlx_lm = False

    task: str | None = setting(None, Role.FIXED)
    dataset_config: Any = setting(None, Role.FIXED)
    lora_rank: int | None = setting(None, Role.FIXED)
    lora_alpha: float | None = setting(None, Role.FIXED)
    target_modules: Any = setting(None, Role.FIXED)
    train_vision: bool = setting(False, Role.FIXED)
    gradient_accumulation_steps: int = setting(1, Role.FIXED)
    beta: float | None = setting(None, Role.VALIDATION, tokens="objectives")
    reference_model: str | None = setting(None, Role.VALIDATION | Role.PATH)
    steps_per_save: int = setting(0, Role.MONITORING)

    @property
    def training_mode(self) -> TrainingMode | None:
        if self.task == "vlm" and self.algorithm == "sft":
            return "pictures"
        return None

    @property
    def steps_between_saves(self) -> int:
        return self.steps_per_save

    @property
    def steps_per_update(self) -> int:
        return self.gradient_accumulation_steps


_CONFIG_CLASSES: dict[str | None, type[TrainingConfig]] = {
    "lm-lora": LmLoraTrainingConfig,
    "vlm": VlmTrainingConfig,
}


def make_training_config(launcher: str | None, values: dict[str, Any]) -> TrainingConfig:
    """Create a config of the class that belongs to a launcher's trainer."""
    return _CONFIG_CLASSES.get(launcher, TrainingConfig).from_values(values)


_PLAIN_WORD = re.compile(r"[\w.+-]{0,100}")


def is_plain_word(text: str) -> bool:
    """Return whether text is one short word, and so cannot be a path, a URL or a sentence."""
    return bool(_PLAIN_WORD.fullmatch(text))


def is_public(names: tuple[str, ...], value: Any) -> bool:
    """Return whether a setting's value may appear on a shared page or a model card.

    Numbers may. Text may only if it is a plain word, and the setting has the role `PUBLIC`.

    Args:
        names: The names of the sections that contain the setting, followed by its own name.
        value: The value of the setting.
    """
    if isinstance(value, list):
        return all(is_public(names, item) for item in value)
    if isinstance(value, str):
        spec = TrainingConfig.get_specs().get(names[0])
        if spec is None or Role.PUBLIC not in spec.roles:
            return False
        return is_plain_word(value) and all(name in spec.keys for name in names[1:])
    return not isinstance(value, dict)


def filter_public_settings(
    settings: dict[str, Any], section: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Return only the settings that may be published, at any depth.

    Args:
        settings: The settings by name.
        section: The names of the sections that contain them.
    """
    public = {}
    for name, value in settings.items():
        if not is_plain_word(name):
            continue
        names = (*section, name)
        if isinstance(value, dict):
            public[name] = filter_public_settings(value, names)
        elif is_public(names, value):
            public[name] = value
    return public
