"""Score single answers with the reward functions of an mlx-lm-lora run."""

import contextlib
import io
from pathlib import Path
from typing import Any

from mlx_report.integrations.patching import import_trainer
from mlx_report.utils.config import hash_json
from mlx_report.utils.files import compute_checksum
from mlx_report.utils.messages import UsageError, describe_error
from mlx_report.utils.training_config import LmLoraTrainingConfig, TrainingConfig

train = import_trainer("mlx_lm_lora.train", "mlx-lm-lora")
grpo = import_trainer("mlx_lm_lora.trainer.grpo_trainer", "mlx-lm-lora")

_END_TAG = "</answer>"  # mlx-lm-lora stops generating here.


class RewardFunctions:
    """The reward functions and weights that a run was trained with.

    Creating this executes the file of reward functions, if the settings name one.

    Attributes:
        max_tokens: The run's limit on the length of a completion.
        version: A hash that changes with the functions' names, their weights and their file.

    Raises:
        UsageError: The run was not trained on rewards, or its functions cannot be loaded.
    """

    def __init__(self, settings: TrainingConfig) -> None:
        config = LmLoraTrainingConfig.from_values(settings.values)
        if config.training_mode != "reward":
            raise UsageError("--scorer reward needs a run that was trained on rewards")
        self.max_tokens = config.max_completion_length
        file = config.reward_functions_file
        if file:
            _load_reward_file(file)
        names = [name.strip() for name in (config.reward_functions or "").split(",") if name]
        weights = (config.reward_weights or "").strip("[]").split(",")
        try:
            functions = [train.get_reward_function(name) for name in names]
            self._functions = functions or train.get_default_reward_functions()
            self._weights = [float(weight) for weight in weights if weight] or None
        except (KeyError, ValueError) as error:
            raise UsageError(
                f"cannot load the run's reward functions: {describe_error(error)}"
            ) from error
        file_checksum = compute_checksum(Path(file)) if file else file
        self.version = int(hash_json([names, self._weights, file_checksum])[:8], 16)

    def compute(self, output: str, prompt: str, expected: str, record: Any) -> float:
        """Return the weighted sum of the rewards for one model output."""
        text, end_tag, _ = output.partition(_END_TAG)
        answer = str(record.get("answer", expected))
        _, metrics = grpo.calculate_rewards_and_advantages(
            self._functions,
            [prompt],
            [text + end_tag],
            [answer],
            [record.get("type")],
            [0],
            [0],
            self._weights,
        )
        return float(metrics["total_rewards_mean"].item())


def _load_reward_file(file: str) -> None:
    """Execute a file that registers reward functions, or raise UsageError with the cause."""
    # mlx-lm-lora prints the cause, and does not raise it.
    with contextlib.redirect_stdout(io.StringIO()) as output:
        is_loaded = train.load_reward_functions_from_file(file)
    if not is_loaded:
        cause = "".join(output.getvalue().splitlines()[1:]) or "the file does not exist"
        raise UsageError(f"cannot run the reward functions in {file}: {cause}")
