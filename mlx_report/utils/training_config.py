"""The settings that only one trainer has. Runs are read by them without that trainer installed.

A job's settings. Each is declared here once; `trainer_recipes` has those of one trainer.

How a setting is declared: as a field of a recipe, with its flag, its help and its roles.
"""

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
    """What a setting means for the commands that read a run."""

    NONE = 0
    LABEL = enum.auto()  # It names or places a run, and is no difference between two.
    MONITORING = enum.auto()  # It changes what is seen and kept of a training, and not the weights.
    FIXED = enum.auto()  # With another value, a checkpoint would mean something else.
    VALIDATION = enum.auto()  # Fixed too, unless the trainer can score its best weights again.
    FIRST_START = enum.auto()  # A resume has no use for it.
    EXAMPLES = enum.auto()  # It decides the held-out rows or their tokens.
    PATH = enum.auto()  # It may be relative to the folder where the run began.
    LOADING = enum.auto()  # A shipped adapter needs it, to be loaded or to be scored.
    PUBLIC = enum.auto()  # It goes on a model card, and its words on a shared page.
    PROTECTION = enum.auto()  # A trainer that runs on its own cannot honour it.


@dataclasses.dataclass(frozen=True)
class SettingSpec:
    """One field of a recipe. Only those with `help` are flags of ours; the rest are a trainer's.

    Attributes:
        launcher: The only one that has the flag, if not all do.
        keys: Those that a section of settings may have.
        tokens: If it decides which tokens a loss is of, what two runs then have different.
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
        """The keywords of `add_argument`, by the field's type."""
        kind = self.type
        if typing.get_origin(kind) in (types.UnionType, typing.Union):
            kind = typing.get_args(kind)[0]
        if kind is bool:
            return {"action": "store_true", "help": self.help}
        keywords: dict[str, Any] = {"metavar": self.metavar, "help": self.help}
        if typing.get_origin(kind) is list:
            keywords["action"] = "append"
        elif typing.get_origin(kind) is typing.Literal:
            keywords["choices"] = typing.get_args(kind)
        elif kind in (int, float):
            keywords["type"] = kind
        return keywords


def setting(default: Any, roles: Role = Role.NONE, **declared: Any) -> Any:
    """A field of a recipe. `default` stands for a setting that was not given."""
    return dataclasses.field(default=default, metadata={"setting": SettingSpec(roles, **declared)})


def to_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def to_cli_args(values: Mapping[str, Any]) -> list[str]:
    """The words of a command line that gives these. A list repeats its flag."""
    words: list[str] = []
    for name, value in values.items():
        for each in value if isinstance(value, list) else [value]:
            if each is not None and each is not False:
                words += [to_flag(name)] if each is True else [to_flag(name), str(each)]
    return words


def to_setting_name(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


_DATA = Role.FIXED | Role.EXAMPLES
_ADAPTER = Role.FIXED | Role.LOADING | Role.PUBLIC
_TOKENS = _DATA | Role.LOADING | Role.PUBLIC
_SAMPLES = Role.MONITORING | Role.PROTECTION

Section = dict[str, Any] | None
REWARD_SCORER = "reward"
_GOALS: dict[str | None, TrainingMode] = {
    **dict.fromkeys((None, "sft"), "answers"),
    **dict.fromkeys(("dpo", "orpo", "cpo", "dsla"), "pairs"),
    **dict.fromkeys(("grpo", "klpo"), "reward"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The settings that we read, typed. `values` has every setting, as it was given."""

    output_flag: ClassVar[str] = "--adapter-path"
    saves_for_mlx_lm: ClassVar[bool] = True

    values: dict[str, Any]

    # Our flags

    report_to: Any = setting(
        None,
        Role.MONITORING,
        metavar="NAMES",
        help="Any of tensorboard, wandb, swanlab, mlflow and trackio, by commas.",
    )
    project_name: str | None = setting(
        None, Role.MONITORING, metavar="NAME", help="The project in the trackers."
    )
    run_name: str | None = setting(
        None, Role.LABEL, metavar="NAME", help="By default, the name of the adapter's folder."
    )
    tag: list[str] | None = setting(None, Role.LABEL, help="A word to find the run by. Repeatable.")
    notify: list[str] | None = setting(
        None,
        Role.LABEL,
        metavar="TARGET",
        help="Say when the run ends, dies or stalls: desktop, or an apprise URL. Repeatable.",
    )
    no_system_metrics: bool = setting(
        False, Role.MONITORING, help="Do not sample the machine's state."
    )
    resume: bool = setting(
        False,
        Role.LABEL | Role.PROTECTION,
        help="Continue the run whose weights are in the adapter's folder.",
    )
    monitor: str | None = setting(
        None,
        metavar="KEY",
        help="The metric that decides the best (default: what the training is for).",
    )
    mode: Mode | None = setting(None, help="Whether a low or a high value of it is better.")
    no_keep_best: bool = setting(False, Role.MONITORING, help="Do not keep the best weights.")
    no_checkpoints: bool = setting(
        False,
        Role.MONITORING,
        help="Save no optimizer state. It saves disk, and rules out --resume.",
    )
    early_stop: int | None = setting(
        None, Role.PROTECTION, metavar="N", help="Stop after N validations without improvement."
    )
    max_minutes: float | None = setting(
        None, Role.PROTECTION, metavar="M", help="Stop after M minutes of training."
    )
    allow_sleep: bool = setting(
        False, Role.MONITORING, help="Do not keep a Mac awake while training."
    )
    epochs: float | None = setting(
        None,
        launcher="lora",
        metavar="N",
        help="Train for N passes over the data, in place of --iters.",
    )
    stock_validation: bool = setting(
        False,
        Role.MONITORING,
        launcher="lora",
        help="Validate on mlx-lm's random draws, not on the same examples each time.",
    )
    answer_after: str | None = setting(
        None,
        Role.EXAMPLES | Role.FIXED,
        launcher="lora",
        metavar="TEXT",
        help="What the answer follows in text rows; '' for no answer (default: found in the rows).",
    )
    scorer: str | None = setting(
        None,
        Role.FIXED | Role.PROTECTION,
        launcher="lora",
        metavar="NAME",
        help="Score the task at each validation, and choose the best by that: auto, label, number, "
        "json, tools, sql, text, chrf, exact, or FILE.py:FUNCTION.",
    )
    scorer_checksum: int | None = setting(None, Role.FIXED)  # of its file
    shots: int | None = setting(
        None,
        Role.MONITORING,
        launcher="lora",
        metavar="N",
        help="The training rows in the prompted base's prompt (default: 8, or one for each label).",
    )
    instruction: str | None = setting(
        None,
        Role.MONITORING,
        launcher="lora",
        metavar="TEXT",
        help="What to tell the prompted base.",
    )
    chat_template_config: str | None = setting(
        None,
        Role.MONITORING,
        launcher="lora",
        metavar="JSON",
        help="Options for the chat template when it asks (default: prompts as in training).",
    )
    sample_prompt: list[str] | None = setting(
        None,
        _SAMPLES,
        launcher="lora",
        metavar="TEXT",
        help="Log a generation from this prompt at each validation. Repeatable.",
    )
    sample_rows: int | None = setting(
        None,
        _SAMPLES,
        launcher="lora",
        metavar="N",
        help="Log generations for N validation rows too, with their expected answers.",
    )
    sample_max_tokens: int = setting(
        100,
        Role.MONITORING,
        launcher="lora",
        metavar="N",
        help="The most tokens in a sample (default: 100).",
    )

    # The model and the data

    model: str = setting("", _DATA | Role.PATH)
    data: str = setting("", _DATA | Role.PATH)
    dataset: Any = setting(None, Role.FIXED)
    hf_dataset: Any = setting(None, _DATA)
    data_fingerprint: dict[str, str] | None = setting(None, Role.FIXED)
    prompt_feature: str | None = setting(None, _DATA)
    completion_feature: str | None = setting(None, _DATA)
    text_feature: str | None = setting(None, _DATA)
    chat_feature: str | None = setting(None, _DATA)
    trust_remote_code: bool = setting(False)

    # The training

    fine_tune_type: str | None = setting(None, _ADAPTER)
    train_type: str | None = setting(None, Role.FIXED | Role.PUBLIC)
    train_mode: str | None = setting(None, Role.FIXED | Role.PUBLIC, tokens="objectives")
    algorithm: str | None = setting(None, Role.FIXED | Role.PUBLIC, tokens="objectives")
    num_layers: int | None = setting(None, _ADAPTER)
    lora_parameters: Section = setting(None, _ADAPTER, keys=("rank", "scale", "dropout", "keys"))
    iters: int = setting(0, Role.PUBLIC)
    batch_size: int = setting(0, Role.FIXED | Role.PUBLIC)
    grad_accumulation_steps: int = setting(1, Role.FIXED | Role.PUBLIC)
    learning_rate: float = setting(0.0, Role.PUBLIC)
    lr_schedule: Section = setting(
        None, Role.PUBLIC, keys=("name", "arguments", "warmup", "warmup_init")
    )
    optimizer: str = setting("", Role.FIXED | Role.PUBLIC)
    optimizer_config: Section = setting(None, Role.PUBLIC)
    max_seq_length: int = setting(0, _TOKENS, tokens="maximum lengths")
    mask_prompt: bool | None = setting(None, _TOKENS, tokens="prompt masking")
    train_on_completions: bool = setting(False, Role.FIXED, tokens="prompt masking")
    seed: int | None = setting(None, Role.FIXED | Role.PUBLIC)
    resume_adapter_file: str | None = setting(None, Role.FIRST_START)
    grad_checkpoint: bool = setting(False, Role.MONITORING)

    # The trainer's timetable and files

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
        """A stored config can hold anything, so a value of another type counts as not given."""
        typed = {}
        for name, declared in cls.get_specs().items():
            if values.get(name) is not None:
                with contextlib.suppress(msgspec.ValidationError):
                    typed[name] = msgspec.convert(values[name], declared.type)
        return cls(values=dict(values), **typed)

    @property
    def known_steps(self) -> int | None:
        """None where the trainer works them out only once the data have loaded."""
        return None if self.values.get("iters") is None or self.epochs else self.iters

    @property
    def steps_between_saves(self) -> int:
        return self.save_every

    @property
    def steps_per_update(self) -> int:
        return self.grad_accumulation_steps

    @property
    def training_mode(self) -> TrainingMode | None:
        """None for a way of training whose rows tell nothing of how well it did."""
        return _GOALS.get(self.train_mode)

    @property
    def custom_scorer(self) -> str | None:
        """What `--scorer` has to be given to run the file that the training was judged by."""
        if self.training_mode == "reward" and self.values.get("reward_functions_file"):
            return REWARD_SCORER
        return self.scorer if ":" in (self.scorer or "") else None

    @property
    def quantizes_base_model(self) -> bool:
        """As it loads it, so that the weights that it trains on are not those on disk."""
        return False

    def with_changes(self, **changes: Any) -> Self:
        return self.from_values(self.values | changes)

    @classmethod
    @functools.cache
    def get_specs(cls) -> dict[str, SettingSpec]:
        return {
            field.name: dataclasses.replace(declared, name=field.name, type=field.type)
            for field in dataclasses.fields(cls)
            if (declared := field.metadata.get("setting"))
        }

    @classmethod
    def names_with_role(cls, roles: Role) -> list[str]:
        """Of the settings that have any of the roles."""
        return [name for name, declared in cls.get_specs().items() if declared.roles & roles]

    @classmethod
    def get_flag_specs(cls, launcher: str) -> list[SettingSpec]:
        """Those that we add to a launcher's trainer."""
        ours = (declared for declared in cls.get_specs().values() if declared.help)
        return [declared for declared in ours if declared.launcher in (None, launcher)]

    def values_with_role(self, roles: Role) -> dict[str, Any]:
        """The values of the settings that have any of the roles."""
        names = self.names_with_role(roles)
        return {name: self.values[name] for name in names if self.values.get(name) is not None}


@dataclass(frozen=True, kw_only=True)
class LmLoraTrainingConfig(TrainingConfig):
    """mlx-lm-lora's."""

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
    """mlx-vlm's."""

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
        return "pictures" if (self.task, self.algorithm) == ("vlm", "sft") else None

    @property
    def steps_between_saves(self) -> int:
        return self.steps_per_save

    @property
    def steps_per_update(self) -> int:
        return self.gradient_accumulation_steps


_BY_LAUNCHER: dict[str | None, type[TrainingConfig]] = {
    "lm-lora": LmLoraTrainingConfig,
    "vlm": VlmTrainingConfig,
}


def make_training_config(launcher: str | None, values: dict[str, Any]) -> TrainingConfig:
    return _BY_LAUNCHER.get(launcher, TrainingConfig).from_values(values)


_WORD = re.compile(r"[\w.+-]{0,100}")


def is_plain_word(text: str) -> bool:
    """It has no room for a path, an address or a sentence."""
    return bool(_WORD.fullmatch(text))


def is_public(names: tuple[str, ...], value: Any) -> bool:
    """Numbers are, and the words of the settings that are declared so.

    Args:
        names: The setting's, after those of the sections that it is in.
    """
    if isinstance(value, list):
        return all(is_public(names, item) for item in value)
    if isinstance(value, str):
        declared = TrainingConfig.get_specs().get(names[0])
        if declared is None or Role.PUBLIC not in declared.roles:
            return False
        return is_plain_word(value) and all(name in declared.keys for name in names[1:])
    return not isinstance(value, dict)


def filter_public_settings(
    settings: dict[str, Any], section: tuple[str, ...] = ()
) -> dict[str, Any]:
    public = {}
    for name in filter(is_plain_word, settings):
        names, value = (*section, name), settings[name]
        if isinstance(value, dict):
            public[name] = filter_public_settings(value, names)
        elif is_public(names, value):
            public[name] = value
    return public
