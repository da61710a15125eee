"""What a launcher needs of a trainer, and what it offers one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from mlx_report.integrations.flags import Flags
from mlx_report.integrations.mlx_lm.data import SplitSource
from mlx_report.integrations.mlx_lm.models import TrainableNetwork
from mlx_report.integrations.mlx_vlm.model import VlmModel
from mlx_report.runs.base_model import BaseFingerprint
from mlx_report.runs.layout import ADAPTER_CONFIG_FILE, WEIGHTS_FILE, format_weights_filename
from mlx_report.utils.files import write_json
from mlx_report.utils.metrics import VALIDATION_LOSS, MonitoredMetric
from mlx_report.utils.training_callback import TrainingCallback
from mlx_report.utils.training_config import TrainingConfig
from mlx_report.utils.weights import get_trainable_weights, save_arrays


class Steps(Protocol):
    """The numbers of the steps to take. They end at a stop, once all is saved."""

    @property
    def done(self) -> int: ...

    def __iter__(self) -> Iterator[int]: ...

    def stop(self, reason: str) -> None:
        """End them once the present one is done."""

    def measure(self, step: int) -> dict[str, float]:
        """What to add to a validation of the trainer's own, of the weights as they are."""


class LanguageModel(NamedTuple):
    """One that can be put to the held-out rows that the settings name."""

    network: TrainableNetwork
    tokenizer: Any


class VisionLanguageModel(NamedTuple):
    """One of mlx-vlm's, with the rows that its trainer has read."""

    vlm: VlmModel
    valid: SplitSource
    train: Sequence[Any]


@dataclass(kw_only=True)
class PreparedTraining:
    """A trainer that has loaded all that it needs, and is about to take its first step.

    Attributes:
        base: For a trainer that has seen it before its adapter was added.
        scores_its_checkpoints: A step's score is of the very weights of that step's checkpoint.
        model_to_evaluate: For a trainer that validates by itself. It raises UsageError if no
            verdict can be had.
    """

    model: Any
    optimizer: Any
    adapter_config: dict[str, Any]
    total: int
    save_every: int
    steps_per_update: int
    base: BaseFingerprint | None = None
    scores_its_checkpoints: bool = False
    model_to_evaluate: Callable[[], LanguageModel | VisionLanguageModel] | None = None

    def train(self, steps: Any) -> None:
        """Take the `Steps`, and report to the host's reporter."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """What a resume needs beside the weights, the optimizer and the random states."""
        raise NotImplementedError

    def resume(self, step: int, state: dict[str, Any]) -> None:
        """Called just before the first step of a resume, with all else restored."""
        raise NotImplementedError

    def write_files(self, folder: Path, numbered: int | None, config: dict[str, Any]) -> None:
        """The files of one save, by default as mlx-lm writes them. `config` has no secrets."""
        weights = get_trainable_weights(self.model)
        for name in (
            [WEIGHTS_FILE]
            if numbered is None
            else [WEIGHTS_FILE, format_weights_filename(numbered)]
        ):
            save_arrays(folder / name, weights)
        write_json(folder / ADAPTER_CONFIG_FILE, config)


class Host(Protocol):
    """A launcher's run, as its trainer sees it."""

    @property
    def reporter(self) -> TrainingCallback: ...

    def protect(self, training: PreparedTraining) -> None:
        """Have it train, with best weights, checkpoints and clean stops."""

    def fall_back(self, problem: str) -> TrainingCallback:
        """Say that the trainer has to run on its own, and get the callback for that.

        Raises:
            UsageError: More than plain reporting was asked for.
        """


AnyHost = TypeVar("AnyHost", contravariant=True)


@dataclass(frozen=True)
class TrainingJob(Generic[AnyHost]):
    """What a trainer is about to do.

    Attributes:
        weights: The file that it saves, at the top of the adapter folder.
        load: Loads the model and the data, and hands the host a `PreparedTraining`.
        objective: What decides the best weights, unless the user names another metric.
        callbacks: The trainer's own table of what `--report-to` can name.
        rescores: It can validate its best weights again, so a resume may change the validation.
    """

    training_config: TrainingConfig
    weights: Path
    load: Callable[[AnyHost], None]
    objective: MonitoredMetric = VALIDATION_LOSS
    callbacks: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    can_revalidate: bool = False


StartJob = Callable[[TrainingJob[Any]], object]


def _by_adapter_path(training_config: TrainingConfig, folder: Path) -> dict[str, str]:
    return {"adapter_path": str(folder)}


@dataclass(frozen=True)
class TrainerIntegration:
    """A trainer's module has one as `TRAINER`, and `cli/parser.py` lists the module.

    Attributes:
        parse: Reads a command line, on top of a resumed run's settings, and starts the job.
        saving_in: The settings that make a run save in a folder.
    """

    training_config: type[TrainingConfig]
    flags: Flags
    parse: Callable[[list[str], dict[str, Any], StartJob], None]
    get_output_settings: Callable[[TrainingConfig, Path], dict[str, str]] = _by_adapter_path
