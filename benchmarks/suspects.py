"""`eval --split train`: how many of its top k suspects are errors, with k planted.

An error is another row's answer. `SUSPECTS_MODEL` and `SUSPECTS_DATA` name a pretrained model and a
folder of chats, in place of the tiny model and its tasks; `SUSPECTS_ITERS` is then the training's
length, and `SUSPECTS_SHARES` lists the shares of errors.
"""

import contextlib
import io
import json
import os
import random
import re
import shutil
from pathlib import Path

from benchmarks.shuffled_labels import write_task
from examples.tiny import make_model, pretrain
from mlx_report import evaluate, fine_tune


def strip_filler(answer):
    """Remove the random letters that end the tiny model's free text, which cannot be wrong."""
    return re.sub("( [abc]){5}$", "", answer)


def plant_errors(source, folder, share, seed):
    """Copy a data folder, give some training rows another answer, and return their lines."""
    shutil.copytree(source, folder)
    file = Path(folder, "train.jsonl")
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    holders = [row["messages"][-1] if "messages" in row else row for row in rows]
    key = "content" if "messages" in rows[0] else "completion"
    answers = [holder[key] for holder in holders]
    draw = random.Random(seed)
    indices = draw.sample(range(len(rows)), round(share * len(rows)))
    for index in indices:
        holders[index][key] = draw.choice(
            [answer for answer in answers if strip_filler(answer) != strip_filler(answers[index])]
        )
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return {index + 1 for index in indices}


def run_trial(data, share, seed, **settings):
    """Train on planted errors. Return their number, the suspects', and the hits in the top k."""
    name = f"{Path(data).name}-{share}-{seed}"
    planted = plant_errors(data, name, share, seed)
    with contextlib.redirect_stdout(io.StringIO()):
        fine_tune(
            data=name,
            adapter_path=f"{name}/adapters",
            mask_prompt=True,
            shots=0,
            seed=seed,
            steps_per_eval=settings["iters"] // 5,
            save_every=settings["iters"] // 5,
            **settings,
        )
    suspects = evaluate(f"{name}/adapters", split="train").suspects
    hits = sum(suspect.line in planted for suspect in suspects[: len(planted)])
    return len(planted), len(suspects), hits


def main():
    if "SUSPECTS_MODEL" in os.environ:
        folders = [os.environ["SUSPECTS_DATA"]]
        settings = {"model": os.environ["SUSPECTS_MODEL"], "learning_rate": 2e-4, "num_layers": 8}
        settings |= {"iters": int(os.environ.get("SUSPECTS_ITERS", "500")), "val_batches": 2}
        seeds = [0]
    else:
        pretrain(make_model("model"))
        folders = ["labels", "free text"]
        for task in folders:
            write_task(task, task, seed=0, is_shuffled=False)
        settings = {"model": "model", "learning_rate": 1e-3, "num_layers": 2, "iters": 250}
        seeds = [0, 1, 2]
    for folder in folders:
        for share in map(float, os.environ.get("SUSPECTS_SHARES", "0,0.1,0.25").split(",")):
            trials = [run_trial(folder, share, seed, **settings) for seed in seeds]
            planted, suspects, hits = map(sum, zip(*trials, strict=True))
            print(
                f"{Path(folder).name}, {share:.0%} planted: {hits} of the top {planted}; "
                f"{suspects} rows listed in {len(seeds)} runs",
                flush=True,
            )
