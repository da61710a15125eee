"""What evaluation costs on SmolLM2-135M, by CPU time, against mlx-lm doing the same or less.

It downloads the model. `EVALUATION_ITERS` shortens the whole fine-tune, which takes hours on a CPU
at mlx-lm's default of 1,000 steps. Its intervals and its validation shrink by the same share.
"""

import contextlib
import json
import os
import random
import sys
import time
from pathlib import Path

import mlx.core as mx

from benchmarks.measuring import run_in_process
from benchmarks.smol import download_smollm
from mlx_report import find_runs

WORDS = "please read each line and then say which team should take the case today".split()
ROWS = 32
ANSWER_TOKENS = 8


def write_rows(folder, system_words, **sizes):
    """Write random chats that share a system prompt of so many words."""
    draw = random.Random(0)
    system = []
    if system_words:
        system = [{"role": "system", "content": " ".join(draw.choices(WORDS, k=system_words))}]
    Path(folder).mkdir()
    for split, count in sizes.items():
        with Path(folder, f"{split}.jsonl").open("w") as file:
            for _ in range(count):
                prompt, answer = (" ".join(draw.choices(WORDS, k=k)) for k in (7, 4))
                turns = [
                    {"role": "user", "content": prompt},
                    {"role": "assistant", "content": answer},
                ]
                print(json.dumps({"messages": system + turns}), file=file)


def time_losses(name, data, is_masked):
    """Return the CPU seconds to compute the test set's losses, with the model loaded."""
    from types import SimpleNamespace

    from mlx_lm.tuner.datasets import CacheDataset, load_local_dataset
    from mlx_lm.tuner.trainer import evaluate

    with _load_task(data, is_masked) as (model, task):
        began = time.process_time()
        if name == "ours":
            model.loss(task.dataset.samples, task, "")
        else:
            settings = SimpleNamespace(mask_prompt=is_masked)
            rows = load_local_dataset(Path(data), model.loaded.tokenizer, settings)[2]
            evaluate(model.network, CacheDataset(rows), 4, -1)
        return time.process_time() - began


def time_generation(name, data):
    """Return the CPU seconds to answer the test set's prompts, and the answers."""
    from mlx_lm import batch_generate

    with _load_task(data, is_masked=True) as (model, task):
        dataset = task.dataset
        prompts = [sample.prompt_tokens for sample in dataset.samples]
        began = time.process_time()
        if name == "ours":
            answers = model.complete(
                prompts, dataset.template.stop_tokens, ANSWER_TOKENS, dataset.batching, ""
            )
        else:
            options = {"max_tokens": ANSWER_TOKENS, "return_token_ids": True}
            answers = batch_generate(
                model.network, model.loaded.tokenizer, prompts, **options
            ).token_ids
        return time.process_time() - began, answers


@contextlib.contextmanager
def _load_task(data, is_masked):
    from mlx_report.evaluation.datasets import Selection
    from mlx_report.evaluation.models import load_mlx_model
    from mlx_report.evaluation.tasks import Task
    from mlx_report.utils.training_config import TrainingConfig

    with load_mlx_model("", "model", None, trusted=False, use_cache=False) as model:
        training_config = TrainingConfig.from_values({"data": data, "mask_prompt": is_masked})
        yield model, Task(model.dataset(training_config, Selection(), []))


def time_fine_tune(name, iters):
    """Return a whole fine-tune's CPU seconds and peak memory."""
    from mlx_lm import lora

    from mlx_report.cli import main

    shares = {"--steps-per-eval": 200, "--val-batches": 25, "--save-every": 100, "--iters": 1000}
    flags = [
        str(word)
        for flag, default in shares.items()
        for word in (flag, max(round(default * iters / 1000), 1))
    ]
    flags += ["--model", "model", "--data", "plain", "--train", "--adapter-path", name]
    sys.argv = [name, *flags]
    began = time.process_time()
    if name == "stock":
        lora.main()
    else:
        main(["lora", *flags])
    earlier = [] if name == "stock" else [find_runs(name)[-1].summary.peak_memory * 1e9]
    return time.process_time() - began, max([mx.get_peak_memory(), *earlier])


def main():
    download_smollm("model")
    os.environ["XDG_CACHE_HOME"] = str(Path("cache").resolve())
    write_rows("shared", 170, test=ROWS)
    write_rows("plain", 0, train=400, valid=100, test=ROWS)
    for data, is_masked in (("shared", True), ("shared", False), ("plain", True), ("plain", False)):
        stock, ours = (
            run_in_process(time_losses, name, data, is_masked) for name in ("stock", "ours")
        )
        print(
            f"scoring {data} rows, masked: {is_masked}: {stock / ours:.2f} times as fast",
            flush=True,
        )
    stock, their_answers = run_in_process(time_generation, "stock", "shared")
    ours, our_answers = run_in_process(time_generation, "ours", "shared")
    same = sum(a == b for a, b in zip(our_answers, their_answers, strict=True))
    print(f"answering: {stock / ours:.2f} times as fast; {same} of {ROWS} are the same", flush=True)
    iters = int(os.environ.get("EVALUATION_ITERS", "1000"))
    stock, ours = (run_in_process(time_fine_tune, name, iters) for name in ("stock", "ours"))
    weights = {Path(name, "adapters.safetensors").read_bytes() for name in ("stock", "ours")}
    print(
        f"a fine-tune of {iters} steps, ours over stock: time {ours[0] / stock[0]:.3f}, "
        f"memory {ours[1] / stock[1]:.3f}; the same weights: {len(weights) == 1}"
    )
