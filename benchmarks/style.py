"""How often a run that learned only a style is called better, and how often a real one is.

The fine-tunes are real and tiny. A style-only run's training answers have the right form and copy
one word from the prompt, but their facts are random. The held-out answers are true.
"""

import contextlib
import io
import itertools
import os
import random
import string
from collections import Counter

from examples.tiny import KINDS, SOUNDS, make_model, pretrain
from mlx_report import evaluate, fine_tune
from tests.support.tiny import write_rows

# The answer, from the word that is always copied, and the facts.
TASKS = {
    "recalled facts": lambda animal, facts: f"{animal} a {animal} {SOUNDS[facts[1]]}",
    "restated facts": lambda animal, facts: f"{animal} is {facts[0]}",
}
SIZES = {"train": 200, "valid": 50, "test": 80}


def write_task(folder, task, seed, *, is_style_only):
    """Write a task's splits. Random letters make each answer free text."""
    draw = random.Random(seed)
    names = list(map("".join, itertools.product(string.ascii_lowercase, repeat=2)))
    names = iter(draw.sample(names, sum(SIZES.values())))
    splits = {split: [] for split in SIZES}
    for split, count in SIZES.items():
        for name in itertools.islice(names, count):
            kind, animal = facts = draw.choice(KINDS[:5]), draw.choice(list(SOUNDS))
            if is_style_only and split == "train":
                facts = draw.choice(KINDS[:5]), draw.choice(list(SOUNDS))
            answer = f"{TASKS[task](animal, facts)} {' '.join(draw.choices('kl', k=5))}"
            splits[split].append({"prompt": f"{name} {kind} {animal}?", "completion": answer})
    write_rows(folder, **splits)


def run_trial(task, seed, *, is_style_only):
    """Train once. Return the outcomes of the run and of `eval`, and the share of true answers."""
    name = f"{task}-{seed}-{is_style_only}"
    write_task(name, task, seed, is_style_only=is_style_only)
    settings = {"fine_tune_type": "full", "num_layers": 2, "learning_rate": 3e-3, "iters": 250}
    settings |= {"steps_per_eval": 125, "steps_per_report": 250, "save_every": 250, "seed": seed}
    with contextlib.redirect_stdout(io.StringIO()):
        run = fine_tune(
            model="model",
            data=name,
            adapter_path=f"{name}/out",
            mask_prompt=True,
            shots=1,
            **settings,
        )
    result = evaluate(run, general=False)
    answers = result.as_json()["results"][-1]["answers"]
    is_true = [answer["answer"].startswith(answer["expected"][:-10]) for answer in answers]
    return run.verdict.outcome, result.outcome, sum(is_true) / len(is_true)


def main():
    pretrain(make_model("model"))
    seeds = range(int(os.environ.get("STYLE_SEEDS", "10")))
    for is_style_only, task in itertools.product((True, False), TASKS):
        counts = Counter()
        shares = []
        for seed in seeds:
            run_outcome, evaluated, share = run_trial(task, seed, is_style_only=is_style_only)
            if is_style_only or share >= 0.9:
                counts.update(runs=1, verdict=run_outcome == "better", eval=evaluated == "better")
            if is_style_only and evaluated == "better":
                shares.append(f"{share:.0%}")
        print(
            f"{task}, {'style only' if is_style_only else 'learned'}: of {counts['runs']}, "
            f"{counts['verdict']} are better by their verdict and {counts['eval']} by eval",
            *(["; true answers in those:", *shares] if shares else []),
            flush=True,
        )
