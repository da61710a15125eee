"""The reward functions of a training of mlx-lm-lora's, for one answer at a time."""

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

_END = "</answer>"  # It stops generating there.


class RewardFunctions:
    """It runs the file of functions, if the settings name one. Raises UsageError.

    Attributes:
        version: It changes with the functions, their weights and their file.
    """

    def __init__(self, settings: TrainingConfig) -> None:
        training_config = LmLoraTrainingConfig.from_values(settings.values)
        if training_config.training_mode != "reward":
            raise UsageError("--scorer reward needs a run that was trained on rewards")
        file, self.max_tokens = (
            training_config.reward_functions_file,
            training_config.max_completion_length,
        )
        with contextlib.redirect_stdout(io.StringIO()) as said:
            if file and not train.load_reward_functions_from_file(file):
                cause = "".join(said.getvalue().splitlines()[1:]) or "it is not there"
                raise UsageError(f"cannot run the reward functions in {file}: {cause}")
        names = [
            name.strip() for name in (training_config.reward_functions or "").split(",") if name
        ]
        weights = [
            each for each in (training_config.reward_weights or "").strip("[]").split(",") if each
        ]
        try:
            self._functions = (
                list(map(train.get_reward_function, names)) or train.get_default_reward_functions()
            )
            self._weights = list(map(float, weights)) or None
        except (KeyError, ValueError) as error:
            raise UsageError(
                f"the run's reward functions cannot be had: {describe_error(error)}"
            ) from error
        self.version = int(
            hash_json([names, self._weights, file and compute_checksum(Path(file))])[:8], 16
        )

    def compute(self, output: str, prompt: str, expected: str, record: Any) -> float:
        """Return the functions' weighted sum."""
        text, answer = "".join(output.partition(_END)[:2]), str(record.get("answer", expected))
        _, figures = grpo.calculate_rewards_and_advantages(
            self._functions,
            [prompt],
            [text],
            [answer],
            [record.get("type")],
            [0],
            [0],
            self._weights,
        )
        return float(figures["total_rewards_mean"].item())
