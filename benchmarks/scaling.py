"""`check`, `eval` and `ship` on the tiny model: seconds by rows, answer length and interface."""

import os
import sys
import time

from benchmarks.measuring import run_in_process
from benchmarks.rows import write_random_chats
from tests.support.processes import lora, run
from tests.support.tiny import make_model

SIZES = (100, 5000)
ANSWER_WORDS = {"short": 1, "long": 12}


def time_function(command, data, rows):
    """Return the seconds of a call from Python, without the imports."""
    import mlx_lm  # noqa: F401

    from mlx_report import check, evaluate, ship

    options = {"data": data, "examples": rows}
    started = time.perf_counter()
    if command == "check":
        check(model="model", data=data)
    elif command == "eval":
        evaluate(f"{data}-adapters", **options)
    else:
        ship(f"{data}-adapters", f"{data}-from-python", **options)
    return time.perf_counter() - started


def time_command(command, data, rows):
    """Return the seconds of a whole process."""
    options = [f"{data}-adapters", "--data", data, "--examples", rows]
    arguments = {
        "check": ["--model", "model", "--data", data],
        "eval": options,
        "ship": [*options, "-o", f"{data}-exported"],
    }
    started = time.perf_counter()
    result = run(sys.executable, "-m", "mlx_report", command, *arguments[command], check=False)
    assert result.returncode in (0, 1), result.stderr  # 1 is a finding, or a model that is no good.
    return time.perf_counter() - started


def main():
    os.environ["XDG_CACHE_HOME"] = os.devnull
    make_model("model")
    for length, words in ANSWER_WORDS.items():
        for rows in SIZES:
            data = f"{length}-{rows}"
            write_random_chats(data, answer_words=words, train=rows, valid=8, test=rows)
            flags = f"--model model --data {data} --train --num-layers 2 --iters 20 --shots 2"
            lora(*flags.split(), "--adapter-path", f"{data}-adapters")
            for command in ("check", "eval", "ship"):
                function = run_in_process(time_function, command, data, rows)
                process = time_command(command, data, rows)
                print(
                    f"{command}, {rows:,} rows, {length} answers: {function:.1f} s from Python, "
                    f"{process:.1f} s as a command",
                    flush=True,
                )
