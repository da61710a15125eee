"""Rounds of fresh processes, and their medians."""

import json
import statistics
import sys

from tests.support.processes import run

ALL_TRACKERS = "tensorboard,wandb,swanlab"
_MARK = "RESULT "


def make_report(step):
    """Make a training report of seven scalars, as mlx-lm sends them."""
    return {
        "iteration": step,
        "train_loss": 2.5 / (1 + step),
        "learning_rate": 1e-5,
        "iterations_per_second": 3.1 + step % 7 / 13,
        "tokens_per_second": 412.5 + step % 11 / 3,
        "trained_tokens": 133 * step,
        "peak_memory": 4.217,
    }


def run_in_process(function, *arguments):
    """Call a module-level function in a new interpreter, and return what it returns."""
    code = (
        "import json, sys; sys.modules['torch'] = None\n"
        f"from {function.__module__} import {function.__name__} as function\n"
        f"print('\\n{_MARK}' + json.dumps(function(*{arguments!r})))"
    )
    output = run(sys.executable, "-c", code, timeout=4 * 3600).stdout
    return json.loads(output.rpartition(_MARK)[2].splitlines()[0])


def run_in_rounds(function, names, rounds):
    """Return `function(name)`'s results by name. Names take turns, so noise hits all alike."""
    results = {name: [] for name in names}
    for _ in range(rounds):
        for name in names:
            results[name].append(run_in_process(function, name))
    return results


def format_spread(values, digits=1):
    """Format the median and the range."""
    middle = statistics.median(values)
    low = min(values)
    high = max(values)
    return f"{middle:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def ratios(numerators, denominators):
    """Divide two lists, element by element."""
    return [a / b for a, b in zip(numerators, denominators, strict=True)]
