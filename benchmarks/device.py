"""Training and evaluation against mlx-lm, on whatever device MLX has.

A GPU is limited by the number of kernels and of waits for them, and a CPU by arithmetic. So the
counts here show a GPU's costs on any device, and the times show this device's.

`DEVICE_MODEL` is `tiny`, `smol` (SmolLM2-135M, which is downloaded) or a model's folder.
`DEVICE_DATA` is a folder of chats, in place of random ones. `DEVICE_ITERS` shortens the fine-tune,
with its intervals and its validation, and `DEVICE_ROWS` the evaluation. `DEVICE_ROUNDS` is the
number of timed pairs of fine-tunes.
"""

import collections
import contextlib
import io
import itertools
import json
import os
import shutil
import statistics
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx

from benchmarks.measuring import format_spread, ratios, run_in_process, run_in_rounds
from benchmarks.rows import write_random_chats
from benchmarks.smol import download_smollm
from mlx_report.integrations.patching import patched
from tests.support.tiny import make_model

ITERS = int(os.environ.get("DEVICE_ITERS", "1000"))
ROWS = int(os.environ.get("DEVICE_ROWS", "400"))
ROUNDS = int(os.environ.get("DEVICE_ROUNDS", "3"))
BATCH_SIZES = (32, 128, 512)
COUNTED_ITERS = 200


@contextlib.contextmanager
def counting(*, operations=False):
    """Count forward passes and, slowly, the operations and the calls that start or await them."""
    from mlx_lm.utils import _get_classes, load_config

    model_class, _ = _get_classes(load_config(Path("model")))
    counts = collections.Counter()

    def count(name, function):
        def counted(*arguments, **options):
            counts[name] += 1
            return function(*arguments, **options)

        return counted

    def wait(function):
        def waiting(*arguments):
            arrays = [array for array in _flatten(arguments) if isinstance(array, mx.array)]
            graph = io.StringIO()
            mx.export_to_dot(graph, *arrays)
            pending = graph.getvalue().count("shape=rectangle")
            counts["operations"] += pending
            counts["synchronizations"] += pending > 0  # Reading a finished array waits for nothing.
            return function(*arguments)

        return waiting if operations else function

    with (
        patched(model_class, __call__=count("passes", model_class.__call__)),
        patched(mx, eval=wait(mx.eval), async_eval=wait(mx.async_eval)),
        patched(mx.array, item=wait(mx.array.item), tolist=wait(mx.array.tolist)),
    ):
        yield counts


def _flatten(tree):
    from mlx.utils import tree_flatten

    return [leaf for _, leaf in tree_flatten(tree)]


def fine_tune(name, iters, after_step):
    """Train with mlx-lm's defaults, scaled to `iters`, and call `after_step` after each step."""
    from mlx_lm import lora
    from mlx_lm.tuner import trainer

    from mlx_report.cli import main

    defaults = {"--steps-per-eval": 200, "--val-batches": 25, "--save-every": 100, "--iters": 1000}
    flags = ["--model", "model", "--data", "data", "--train", "--adapter-path", f"{name}-{iters}"]
    flags += ["--num-layers", "-1" if Path("model/tiny").exists() else "16"]
    for flag, default in defaults.items():
        flags += [flag, str(max(round(default * iters / 1000), 1))]
    sys.argv = [name, *flags]
    clear_cache = trainer._clear_cache
    evaluate = trainer.evaluate
    state = SimpleNamespace(is_validating=False, validation_starts=[])

    def timed_evaluate(*arguments, **options):
        state.is_validating = True
        state.validation_starts.append(time.perf_counter())
        loss = evaluate(*arguments, **options)
        state.is_validating = False
        return loss

    def after_batch(threshold):  # mlx-lm calls this after each step and each validation batch.
        clear_cache(threshold)
        if not state.is_validating:
            after_step()

    timed_evaluate.__wrapped__ = evaluate
    with patched(trainer, _clear_cache=after_batch, evaluate=timed_evaluate):
        lora.main() if name == "stock" else main(["lora", *flags])
    return state.validation_starts[0]


def time_fine_tune(name):
    """Return the seconds of a whole fine-tune and of its parts, and its peak memory."""
    shutil.rmtree(f"{name}-{ITERS}", ignore_errors=True)
    started = time.perf_counter()
    from mlx_lm.tuner import trainer

    ends = []
    first_step = []
    value_and_grad = trainer.nn.value_and_grad

    def note_first_step(*arguments):
        function = value_and_grad(*arguments)
        return lambda *batch: (first_step.append(time.perf_counter()), function(*batch))[1]

    peaks = []
    reset_peak = mx.reset_peak_memory
    with (
        patched(trainer.nn, value_and_grad=note_first_step),
        patched(mx, reset_peak_memory=lambda: (peaks.append(mx.get_peak_memory()), reset_peak())),
    ):
        first_validation = fine_tune(name, ITERS, lambda: ends.append(time.perf_counter()))
    # Ten steps have one report. The median leaves out those with a validation or a save.
    tens = [later - earlier for earlier, later in itertools.pairwise(ends[::10])]
    return {
        "whole run": time.perf_counter() - started,
        "from the first validation to the first step": first_step[0] - first_validation,
        "a step": statistics.median(tens) / 10,
        "peak memory": max([mx.get_peak_memory(), *peaks]),
    }


def count_step(name):
    """Return the operations and the synchronizations of a step, over ten steps with one report."""
    totals = []
    with counting(operations=True) as counts:
        fine_tune(name, COUNTED_ITERS, lambda: totals.append(counts.copy()))
    steps = [later - earlier for earlier, later in itertools.pairwise(totals)]
    reported = steps[9]  # from step 10 to step 11, with neither a validation nor a save
    plain = steps[12]
    return {
        key: (9 * plain[key] + reported[key]) / 10 for key in ("operations", "synchronizations")
    }


def compare_training():
    # Counting comes first, so that no timed run has to build kernels.
    stock, ours = (run_in_process(count_step, name) for name in ("stock", "ours"))
    for key in stock:
        print(f"{key} in a step: {ours[key]:,.1f}, and mlx-lm {stock[key]:,.1f}", flush=True)
    results = run_in_rounds(time_fine_tune, ["stock", "ours"], ROUNDS)
    for key in results["stock"][0]:
        stock, ours = ([result[key] for result in results[name]] for name in ("stock", "ours"))
        print(
            f"{key}: {format_spread(ratios(ours, stock), 2)} of mlx-lm's "
            f"({statistics.median(ours):.3g}, {statistics.median(stock):.3g})"
        )
    files = [Path(f"{name}-{ITERS}/adapters.safetensors") for name in ("stock", "ours")]
    print(f"the same weights: {files[0].read_bytes() == files[1].read_bytes()}", flush=True)


def run_eval(purpose):
    """Run a whole `eval`. Return its counts, and the time and the work of each set of answers."""
    from mlx_report import evaluate
    from mlx_report.evaluation.models import MLXModel

    sets = []
    generate = MLXModel.generate

    def timed_generate(model, samples, task, *arguments):
        started = time.perf_counter()
        outputs = generate(model, samples, task, *arguments)
        answer_set = {
            "seconds": time.perf_counter() - started,
            "is_tuned": bool(model.fingerprint.weights),
            "prompts": [sample.prompt_tokens for sample in samples],
            "stops": sorted(task.dataset.template.stop_tokens),
            "max_tokens": task.max_tokens,
            "answers": [output.raw for output in outputs],
        }
        sets.append(answer_set)
        return outputs

    started = time.perf_counter()
    with (
        patched(MLXModel, generate=timed_generate),
        counting(operations=purpose == "count") as counts,
    ):
        evaluate(f"ours-{ITERS}", examples=ROWS)
    return {"seconds": time.perf_counter() - started, "sets": sets, **counts}


def run_batch_generate(batch_size, purpose):
    """Answer the prompts that `eval` answered. Return the seconds, the counts and the answers."""
    from mlx_lm import batch_generate, load

    seconds = 0.0
    answers = []
    with counting(operations=purpose == "count") as counts:
        for answer_set in json.loads(Path("sets.json").read_text()):
            adapter = f"ours-{ITERS}/best" if answer_set["is_tuned"] else None
            model, tokenizer = load("model", adapter_path=adapter)
            tokenizer._eos_token_ids = set(answer_set["stops"])
            started = time.perf_counter()
            response = batch_generate(
                model,
                tokenizer,
                answer_set["prompts"],
                max_tokens=answer_set["max_tokens"],
                completion_batch_size=batch_size,
                prefill_batch_size=batch_size,
            )
            seconds += time.perf_counter() - started
            answers += response.texts
    return {"seconds": seconds, "answers": answers, **counts}


def compare_evaluation():
    ours = run_in_process(run_eval, "time")
    Path("sets.json").write_text(json.dumps(ours["sets"]))
    sizes = sorted({min(size, ROWS) for size in BATCH_SIZES})
    theirs = {size: run_in_process(run_batch_generate, size, "time") for size in sizes}
    best = min(sizes, key=lambda size: theirs[size]["seconds"])
    seconds = sum(answer_set["seconds"] for answer_set in ours["sets"])
    answers = [answer for answer_set in ours["sets"] for answer in answer_set["answers"]]
    same = sum(a == b for a, b in zip(answers, theirs[best]["answers"], strict=True))
    print(
        f"answers: {theirs[best]['seconds'] / seconds:.1f} times as fast as batch_generate at its "
        f"best size, {best} ({seconds:.3g} s; the whole eval {ours['seconds']:.3g} s); "
        f"{same} of {len(answers)} are the same"
    )
    ours = run_in_process(run_eval, "count")
    peer = run_in_process(run_batch_generate, 128, "count")
    for key in ("passes", "synchronizations"):
        print(f"{key}: {ours[key]:,} in a whole eval; {peer[key]:,} in batch_generate at 128")


def main():
    os.environ["XDG_CACHE_HOME"] = os.devnull  # so that no result is cached
    model = os.environ.get("DEVICE_MODEL", "tiny" if mx.default_device() == mx.cpu else "smol")
    if model == "tiny":
        (make_model("model") / "tiny").touch()
    elif model == "smol":
        download_smollm("model")
    else:
        Path("model").symlink_to(model)
    if "DEVICE_DATA" in os.environ:
        Path("data").symlink_to(os.environ["DEVICE_DATA"])
    else:
        write_random_chats("data", answer_words=1, train=1000, valid=100, test=ROWS)
    print(f"{model} on {mx.default_device()}", flush=True)
    compare_training()
    compare_evaluation()
