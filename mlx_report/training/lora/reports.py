"""Compute the metrics that a fine-tune reports: loss, throughput, memory and gradient norm."""

import math
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlx_report.utils.metrics import ANSWER_VALIDATION_METRICS, VAL_SCORE
from mlx_report.utils.training_config import TrainingConfig

_TRAIN_KEYS = """
    train_loss learning_rate epoch trained_tokens iterations_per_second tokens_per_second
    peak_memory active_memory cache_memory
    """.split()


def list_monitorable_keys(
    config: TrainingConfig, *, has_validation: bool, has_grad_norm: bool
) -> list[str]:
    """List the metrics that a fine-tune reports repeatedly, which `--monitor` may name."""
    keys = []
    if has_validation:
        keys += ["val_loss", "val_perplexity"]
        keys += [metric.key for metric in ANSWER_VALIDATION_METRICS]
        if config.scorer:
            keys.append(VAL_SCORE.key)
        keys.append("val_time")
        if config.sample_prompt or config.sample_rows:
            keys.append("unfinished_samples")
    keys += _TRAIN_KEYS
    if has_grad_norm:
        keys.append("grad_norm")
    return keys


@dataclass
class ReportWindow:
    """Running totals over the steps since the last training report.

    The field names are keys in stored checkpoints.

    Attributes:
        updates: The number of optimizer updates whose norms are summed in `grad_norm`.
        its_rows: The line numbers of the rows in the batch that had the `highest_loss`.
    """

    steps: int = 0
    loss: float = 0.0
    tokens: int = 0
    seconds: float = 0.0
    updates: int = 0
    grad_norm: float = 0.0
    highest_loss: float = -math.inf
    its_rows: tuple[int, ...] = ()

    def add_step(
        self, *, loss: float, tokens: int, seconds: float, grad_norm: float | None, lines: list[int]
    ) -> None:
        """Add one step to the totals. `lines` are the line numbers of its batch's rows."""
        self.steps += 1
        if not loss <= self.highest_loss:  # Written this way so that NaN counts as the highest.
            self.highest_loss = loss
            self.its_rows = tuple(sorted(lines))
        with np.errstate(all="ignore"):  # Sum in single precision, to match mlx-lm exactly.
            self.loss = float(np.float32(self.loss) + np.float32(loss))
        self.tokens += tokens
        self.seconds += seconds
        if grad_norm is not None:
            self.updates += 1
            self.grad_norm += grad_norm

    def compute_metrics(self) -> dict[str, float]:
        """Return the window's mean loss, throughput and, if it was measured, gradient norm."""
        metrics = {
            "train_loss": self.loss / self.steps,
            "iterations_per_second": self.steps / self.seconds,
            "tokens_per_second": self.tokens / self.seconds,
        }
        if self.updates:
            metrics["grad_norm"] = self.grad_norm / self.updates
        return metrics


def build_memory_report(peak_bytes: int) -> dict[str, float]:
    """Return the given peak memory, and MLX's current active and cached memory, all in GB."""
    return {
        "peak_memory": peak_bytes / 1e9,
        "active_memory": mx.get_active_memory() / 1e9,
        "cache_memory": mx.get_cache_memory() / 1e9,
    }


def compute_perplexity(loss: float) -> float:
    """Return exp(loss), or infinity if that overflows."""
    try:
        return math.exp(loss)
    except OverflowError:
        return math.inf


def build_test_report(loss: float) -> dict[str, float]:
    """Return the metrics to log for a test loss."""
    return {"test_loss": loss, "test_perplexity": compute_perplexity(loss)}
