"""The interface between a launcher (a command such as `mlx_report lora`) and a trainer.

A `TrainerIntegration` parses the command line into a `TrainingJob`. The job loads the model and
the data, and hands a `PreparedTraining` to the launcher, which is the `TrainingHost`.
"""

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


class StepIterator(Protocol):
    """Yields the numbers of the steps to run. After a stop, it saves everything and then ends."""

    @property
    def done(self) -> int:
        """The number of completed steps, including those before a resume."""

    def __iter__(self) -> Iterator[int]: ...

    def stop(self, reason: str) -> None:
        """End the iteration after the current step."""

    def measure(self, step: int) -> dict[str, float]:
        """Evaluate the current weights, and return metrics to add to the trainer's validation."""


class LanguageModel(NamedTuple):
    """A language model in training, to evaluate on the held-out data that the settings name.

    Attributes:
        alters_base: The trainer changes how the base model's own layers compute.
    """

    network: TrainableNetwork
    tokenizer: Any
    alters_base: bool = False


class VisionLanguageModel(NamedTuple):
    """An mlx-vlm model in training, with the validation and training rows that its trainer read."""

    vlm: VlmModel
    valid: SplitSource
    train: Sequence[Any]


@dataclass(kw_only=True)
class PreparedTraining:
    """A trainer that has loaded its model and data, and is about to run its first step.

    Attributes:
        total: The number of steps in the whole run.
        base: The base model's fingerprint, if the trainer took it before adding the adapter.
        validates_saved_weights: A step's validation measures exactly the weights in that step's
            checkpoint.
        model_to_evaluate: Returns the model, for a trainer that runs its own validation. It raises
            UsageError if the run cannot get a verdict.
    """

    model: Any
    optimizer: Any
    adapter_config: dict[str, Any]
    total: int
    save_every: int
    steps_per_update: int
    base: BaseFingerprint | None = None
    validates_saved_weights: bool = False
    model_to_evaluate: Callable[[], LanguageModel | VisionLanguageModel] | None = None

    def train(self, steps: Any) -> None:
        """Run the steps of a `StepIterator`, and report to the host's reporter."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """Return the state that a resume needs besides weights, optimizer and random states."""
        raise NotImplementedError

    def resume(self, step: int, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`.

        This is called just before the first step of a resumed run, when all else has been restored.
        """
        raise NotImplementedError

    def write_files(self, folder: Path, numbered: int | None, config: dict[str, Any]) -> None:
        """Write the weights and the adapter config to `folder`, by default as mlx-lm does.

        Args:
            numbered: If given, also write an intermediate checkpoint with this step number.
            config: The adapter config, with its secrets already removed.
        """
        weights = get_trainable_weights(self.model)
        save_arrays(folder / WEIGHTS_FILE, weights)
        if numbered is not None:
            save_arrays(folder / format_weights_filename(numbered), weights)
        write_json(folder / ADAPTER_CONFIG_FILE, config)


class TrainingHost(Protocol):
    """The services that a launcher offers to the trainer that it runs."""

    @property
    def reporter(self) -> TrainingCallback: ...

    def protect(self, training: PreparedTraining) -> None:
        """Run the training with best-weight tracking, checkpoints and clean stops."""

    def fall_back(self, problem: str) -> TrainingCallback:
        """Warn that the trainer must run unprotected, and return the callback to report to.

        Raises:
            UsageError: The user asked for more than plain reporting.
        """


HostT = TypeVar("HostT", contravariant=True)


@dataclass(frozen=True)
class TrainingJob(Generic[HostT]):
    """A parsed training command, before its model and data are loaded.

    Attributes:
        weights: The file that the trainer saves, at the top of the adapter folder.
        load: Loads the model and the data, and hands a `PreparedTraining` to the host.
        objective: The metric that selects the best weights, unless the user names another.
        callbacks: The trainer's own callbacks for `--report-to`, by name.
        can_revalidate: The trainer can validate its best weights again, so a resume may change
            the validation settings.
    """

    training_config: TrainingConfig
    weights: Path
    load: Callable[[HostT], None]
    objective: MonitoredMetric = VALIDATION_LOSS
    callbacks: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    can_revalidate: bool = False


StartJob = Callable[[TrainingJob[Any]], object]


def _get_adapter_path_setting(training_config: TrainingConfig, folder: Path) -> dict[str, str]:
    return {"adapter_path": str(folder)}


@dataclass(frozen=True)
class TrainerIntegration:
    """The entry point of a supported trainer.

    A trainer's module defines one as `TRAINER`, and `cli/parser.py` lists the module.

    Attributes:
        flags: The flags that we add to the trainer's own.
        parse: Parses a command line, on top of a resumed run's settings, and starts the job.
        get_output_settings: Returns the settings that make a run save in the given folder.
    """

    training_config: type[TrainingConfig]
    flags: Flags
    parse: Callable[[list[str], dict[str, Any], StartJob], None]
    get_output_settings: Callable[[TrainingConfig, Path], dict[str, str]] = (
        _get_adapter_path_setting
    )
