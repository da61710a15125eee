"""Precision and recall of the findings, on real fine-tunes that are driven into each condition.

A condition counts only if it took hold, which a large test set decides and no rule sees. A run for
which that is unclear is not counted for that kind. `FINDINGS_SEED` gives other runs.

`FINDINGS_LOGS` names a folder of logs to measure on instead. Its `labels.json` gives each file's
`kinds`, and those that are `unsure`.
"""

import contextlib
import io
import itertools
import json
import os
import random
from collections import Counter
from pathlib import Path

from examples.tiny import KINDS, SOUNDS, make_model
from mlx_report import StopTraining, find_runs, fine_tune
from mlx_report.analysis.findings.rules import diagnose_run
from mlx_report.cli import main as command
from tests.support.tiny import write_rows

FINDING_KINDS = ["overfitting", "relapse", "divergence", "no_learning", "loss_spike"]
SHAPES = [  # steps, validations, batch size, steps in a report, random validation batches
    (40, 3, 4, 5, None),
    (80, 5, 1, 5, 25),
    (80, 4, 2, 10, 5),
    (160, 10, 1, 10, 10),
    (100, 2, 2, 4, None),
]
POISON = {"text": "".join(map(chr, range(35, 64)))}


def make_sentences(count, subjects, draw):
    """Make rows of several lengths, with words that cannot be predicted, so that batches vary."""
    rows = []
    for _ in range(count):
        adjectives = " ".join(draw.choices(KINDS, k=draw.randint(1, 4)))
        animal = draw.choice(subjects)
        rows.append({"text": f"{adjectives} {animal} {SOUNDS[animal]}"})
    return rows


def make_base(draw):
    """Train a base that knows half of the animals, as a real base knows part of a task."""
    make_model("random")
    write_rows(train=make_sentences(2000, list(SOUNDS)[:3], draw))
    settings = {"fine_tune_type": "full", "num_layers": 2, "learning_rate": 5e-3, "iters": 400}
    fine_tune(model="random", data="data", batch_size=4, adapter_path="pretrained", **settings)
    command(["ship", "pretrained", "-o", "base", "--fuse"])


def train(condition, shape, seed):
    """Train into a condition. Return the run, and its first, lowest and last test loss."""
    steps, validations, batch_size, per_report, draws = shape
    draw = random.Random(seed)
    new = list(SOUNDS)[3:]
    rows = make_sentences(4 if condition == "overfitting" else 2000, new, draw)
    growth = draw.uniform(30, 150) ** (1 / steps)
    settings = {
        "overfitting": {"learning_rate": 2e-3, "fine_tune_type": "full"},
        "no_learning": {"learning_rate": 10 ** draw.uniform(-9, -7)},
        "divergence": {"learning_rate": draw.choice([0.1, 1, 1e38])},
        "relapse": {"lr_schedule": {"name": "exponential_decay", "arguments": [4e-4, growth]}},
    }.get(condition, {"learning_rate": draw.choice([1e-4, 3e-4, 1e-3])})
    if condition == "loss_spike":
        rows = [*rows[: steps - 1], POISON]
        batch_size = per_report = 1
    write_rows(train=rows, valid=make_sentences(100, new, draw), test=make_sentences(60, new, draw))
    settings |= {"iters": steps, "steps_per_eval": steps // validations, "seed": seed}
    settings |= {"batch_size": batch_size, "steps_per_report": per_report, "num_layers": 2}
    settings |= {
        "stock_validation": bool(draws),
        "val_batches": draws or 8,
        "save_every": steps // 4,
    }
    folder = f"runs/{condition}-{seed}"
    with contextlib.suppress(StopTraining):
        fine_tune(model="base", data="data", adapter_path=folder, **settings)
    (run,) = find_runs(folder)
    if run.status == "diverged":
        return run, None
    with contextlib.redirect_stdout(printed := io.StringIO()):
        command(["eval", folder, f"{folder}/adapters.safetensors", "--numbered", "--json"])
    results = json.loads(printed.getvalue())["results"]
    losses = {result["step"] or 0: float(result["nll"]) for result in results}
    return run, (losses[0], min(losses.values()), losses[steps])


def label_run(condition, run, losses):
    """Return the findings that a run should have, and those for which that is unclear."""
    if losses is None:
        return {"divergence"}, set()
    start, lowest, last = losses
    if condition == "divergence":
        return (
            ({condition}, set()) if lowest == start < last / 1.05 else (set(), set(FINDING_KINDS))
        )
    if condition == "relapse":
        has_relapsed = lowest < 0.9 * start and 1.4 * lowest < last < 1.5 * start
        return ({condition}, set()) if has_relapsed else (set(), set(FINDING_KINDS))
    if condition == "overfitting":
        return ({condition}, set()) if last > 1.15 * lowest else (set(), {condition})
    if condition == "loss_spike":
        batches = run.journals.history().worst_batches.values()
        is_clear = any(run.config["iters"] in batch.rows and batch.step > 10 for batch in batches)
        return ({condition}, set()) if is_clear else (set(), {condition})
    if lowest > 0.95 * start:
        return ({"no_learning"}, set()) if lowest > 0.99 * start else (set(), {"no_learning"})
    return set(), set()


def train_runs(seed):
    """Yield a labelled run for each condition and shape."""
    conditions = [*FINDING_KINDS, "healthy", "healthy", "healthy"]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        make_base(random.Random(0))
        for number, (condition, shape) in enumerate(itertools.product(conditions, SHAPES)):
            run, losses = train(condition, shape, 1000 * seed + number)
            yield run, *label_run(condition, run, losses)


def import_runs(folder):
    """Yield a labelled run for each log in a folder."""
    for name, labels in json.loads((folder / "labels.json").read_text()).items():
        with contextlib.redirect_stdout(io.StringIO()):
            command(["import", str(folder / name), "--log-dir", name])
        yield find_runs(name)[0], set(labels["kinds"]), set(labels["unsure"])


def print_precision_and_recall(labelled):
    """Compare each run's findings with its labels."""
    counts = {kind: Counter() for kind in FINDING_KINDS}
    for run, kinds, unsure in labelled:
        detected = {finding.kind for finding in diagnose_run(run)}
        for kind in set(FINDING_KINDS) - unsure:
            counts[kind][kind in kinds, kind in detected] += 1
            if (kind in kinds) != (kind in detected):
                print(f"  {'missed' if kind in kinds else 'false'} {kind}: {run.name}")
    print(f"{len(labelled)} runs")
    for kind, count in (counts | {"all": sum(counts.values(), Counter())}).items():
        right = count[True, True]
        false = count[False, True]
        missed = count[True, False]
        print(f"{kind}: precision {right} of {right + false}, recall {right} of {right + missed}")


def main():
    os.environ["XDG_CACHE_HOME"] = str(Path("cache").resolve())
    logs = os.environ.get("FINDINGS_LOGS")
    seed = int(os.environ.get("FINDINGS_SEED", "1"))
    print_precision_and_recall(list(import_runs(Path(logs)) if logs else train_runs(seed)))
