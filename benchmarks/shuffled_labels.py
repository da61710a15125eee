"""How often a shuffled-label run is called better, and a run that learned its task is not.

The fine-tunes are real and tiny. Shuffled answers are drawn at random in every split. Whether a
run has learned is decided on 200 other rows, which its verdict never sees.
"""

import contextlib
import io
import itertools
import json
import os
import random
import string
from collections import Counter
from pathlib import Path

from examples.tiny import SOUNDS, make_model, pretrain
from mlx_report import fine_tune
from mlx_report.cli import main as command

ANIMALS = list(SOUNDS)
TASKS = {  # an answer, from the animal and a random draw
    "labels": lambda animal, draw: f"It says {SOUNDS[animal]}.",
    "lopsided": lambda animal, draw: "spam" if animal == "cat" else "ham",
    "free text": lambda animal, draw: f"{SOUNDS[animal]} {' '.join(draw.choices('abc', k=5))}",
}
SIZES = {"train": 200, "valid": 80, "test": 200}


def write_task(folder, task, seed, *, is_shuffled, sizes=SIZES):
    """Write a task's splits. Shuffled answers have nothing to do with the prompts."""
    draw = random.Random(seed)
    names = list(itertools.product(string.ascii_lowercase, repeat=3))
    names = iter(draw.sample(names, sum(sizes.values())))
    Path(folder).mkdir()
    for split, count in sizes.items():
        with Path(folder, f"{split}.jsonl").open("w") as file:
            for name in itertools.islice(names, count):
                animal = draw.choice(ANIMALS)
                answer = TASKS[task](draw.choice(ANIMALS) if is_shuffled else animal, draw)
                row = {"prompt": f"{''.join(name)} {animal}?", "completion": answer}
                print(json.dumps(row), file=file)


def run_json_command(*words):
    """Run a command with `--json`, and parse what it prints."""
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()),
    ):
        command([*map(str, words), "--json"])
    return json.loads(out.getvalue())


def run_trial(task, seed, *, is_shuffled, is_masked):
    """Train once. Return the run's outcome, `eval`'s on 80 test rows, and whether it learned."""
    name = f"{task}-{seed}-{is_shuffled}-{is_masked}"
    write_task(name, task, seed, is_shuffled=is_shuffled)
    settings = {"fine_tune_type": "full", "num_layers": 2, "learning_rate": 3e-3, "iters": 250}
    settings |= {"steps_per_eval": 25, "steps_per_report": 250, "save_every": 250, "seed": seed}
    with contextlib.redirect_stdout(io.StringIO()):
        run = fine_tune(
            model="model",
            data=name,
            adapter_path=f"{name}/adapters",
            mask_prompt=is_masked,
            **settings,
        )
    run_outcome = run_json_command("show", run.path)["verdict"]["outcome"]
    evaluated = run_json_command("eval", run.path, "--examples", 80)["results"][-1]
    has_learned = False
    if not is_shuffled:
        answers = run_json_command("eval", run.path, "--shots", 0)["results"][-1]["answers"]
        words = 3 if task == "labels" else 1  # those that the prompt decides
        right = [
            answer["answer"].split()[:words] == answer["expected"].split()[:words]
            for answer in answers
        ]
        has_learned = sum(right) >= 0.95 * len(right)
    return run_outcome, evaluated["outcome"], has_learned


def main():
    pretrain(make_model("model"))
    seeds = range(int(os.environ.get("SHUFFLED_SEEDS", "10")))
    for is_shuffled, task in itertools.product((True, False), TASKS):
        counts = Counter()
        for seed, is_masked in itertools.product(seeds, (True, False)):
            run_outcome, evaluated, has_learned = run_trial(
                task, seed, is_shuffled=is_shuffled, is_masked=is_masked
            )
            if is_shuffled or has_learned:
                counts.update(runs=1, verdict=run_outcome == "better", eval=evaluated == "better")
        print(
            f"{task}, {'shuffled' if is_shuffled else 'runs that learned'}: of {counts['runs']}, "
            f"{counts['verdict']} are better by their verdict and {counts['eval']} by eval",
            flush=True,
        )
