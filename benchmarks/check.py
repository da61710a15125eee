"""`mlx_report check` against mlx-lm's own tokenizing of the same chats."""

import contextlib
import io
import json
import random
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import psutil

from benchmarks.measuring import format_spread, ratios, run_in_process
from examples.tiny import make_model


def measure(name, data):
    """Return the seconds and the peak memory growth in MB, both counted after the imports."""
    from mlx_lm.tuner.datasets import create_dataset
    from mlx_lm.utils import load_tokenizer

    import mlx_report.cli.check

    def sample():
        while True:
            sizes.append(psutil.Process().memory_info().rss / 1e6)
            time.sleep(0.05)

    load_tokenizer("model")  # It imports more.
    sizes = [psutil.Process().memory_info().rss / 1e6]
    threading.Thread(target=sample, daemon=True).start()
    began = time.perf_counter()
    if name == "check":
        with contextlib.redirect_stdout(io.StringIO()):
            assert (
                mlx_report.cli.check.main(["--model", "model", "--data", data, "--mask-prompt"])
                == 0
            )
    else:
        settings = SimpleNamespace(mask_prompt=True)
        chats = create_dataset([{"messages": []}], load_tokenizer("model"), settings)
        with Path(data, "train.jsonl").open() as file:
            for line in file:
                chats.process(json.loads(line))
    return time.perf_counter() - began, max(sizes) - sizes[0]


def write_chats(folder, rows):
    """Write a training file with this many distinct short chats."""
    draw = random.Random(0)
    words = ["select", "name", "from", "table", "where", "year", "is", "the"]
    Path(folder).mkdir()
    with Path(folder, "train.jsonl").open("w") as file:
        for row in range(rows):
            turns = {
                "user": f"{row} {' '.join(draw.choices(words, k=16))}",
                "assistant": f"is {row}",
            }
            chat = [{"role": role, "content": content} for role, content in turns.items()]
            print(json.dumps({"messages": chat}), file=file)


def main():
    make_model("model")
    for rows, rounds in ((20_000, 3), (200_000, 1)):
        data = f"data-{rows}"
        write_chats(data, rows)
        ours = []
        theirs = []
        memory = []
        for _ in range(rounds):
            seconds, growth = run_in_process(measure, "check", data)
            ours.append(seconds)
            memory.append(growth)
            theirs.append(run_in_process(measure, "tokenize", data)[0])
        ratio = format_spread(ratios(ours, theirs), 2)
        print(
            f"{rows:,} rows: {format_spread(ours)} s; over tokenizing: {ratio}; "
            f"memory grew by {max(memory):.0f} MB"
        )
