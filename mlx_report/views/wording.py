"""What the terminal and the page both say of a run."""

import shlex
from typing import Any

from ..core.formatting import human_readable_time, number
from ..store.layout import ADAPTER_CONFIG
from ..store.run import Run
from ..store.summary import Summary
from ..store.weights import Best


def figures(summary: Summary, total: Any = None) -> list[str]:
    """The headline figures that the run has."""
    of_total = f" of {total:,}" if isinstance(total, int) and total != summary.step else ""
    known = {
        f"step {summary.step or 0:,}{of_total}": summary.step,
        human_readable_time(summary.seconds): summary.seconds,
        f"train loss {number(summary.train_loss)}": summary.train_loss,
        f"{number(summary.tokens_per_second)} tok/s": summary.tokens_per_second,
        f"{number(summary.peak_memory)} GB peak": summary.peak_memory,
    }
    return [words for words, value in known.items() if value is not None]


def best_words(best: Best) -> str:
    return f"validation loss {number(best.val_loss)} at step {best.step:,}"


def try_command(run: Run, folder: str) -> str | None:
    """The command that generates from a run's best weights, if mlx-lm can load them."""
    model = run.config.get("model")
    if not (run.best and run.best.path and (run.best.path / ADAPTER_CONFIG).exists() and model):
        return None
    words = ["--model", str(model), "--adapter-path", folder, "--prompt", "Hello"]
    return f"mlx_lm.generate {shlex.join(words)}"


def setting(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(setting, value))
    return "-" if value is None else str(value)
