"""A run's verdict, `eval`, `ship` and `compare` agree on the base, the examples and the leader."""

import json
import os
import shutil
from pathlib import Path

import pytest

from mlx_report import compare, evaluate, find_runs, ship
from mlx_report.analysis.stored_results import read_best_validation
from tests.support.processes import lora
from tests.support.tiny import SOUNDS, chat, write_rows

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("_in_a_learned_project")]
FLAGS = "--model model --data data --train --num-layers 2 --mask-prompt".split()


@pytest.mark.parametrize("overwrites_its_start", [False, True])
def test_a_second_stage_that_learned_nothing_has_no_gain(overwrites_its_start):
    first = evaluate("adapters/adapters.safetensors").figures
    start = "adapters/adapters.safetensors"
    if overwrites_its_start:
        Path("second").mkdir()
        start = shutil.copy(start, "second")
    more = "--iters 4 --learning-rate 1e-9 --adapter-path second"
    lora(*FLAGS, *more.split(), "--resume-adapter-file", start)
    shutil.rmtree("adapters")
    (run,) = find_runs("second")

    on_validation = evaluate("second", split="valid", generate=False).verdict
    by_loss = read_best_validation(run).loss_verdict
    assert on_validation.base.value == pytest.approx(by_loss.base.value, rel=1e-4)
    # If no step beat the start, the last weights are evaluated, and those were not picked.
    assert on_validation.picked_from == (run.verdict.picked_from if run.best.step else 1)
    verdict = evaluate("second").verdict
    assert verdict.base.value == first["eval/score"] > 0.5
    assert verdict.conclusion == "no_better_than_base"
    assert evaluate("second", split="valid").verdict.base.value == run.verdict.base.value
    assert ship("second", "out").outcome == "no_gain"


@pytest.mark.parametrize("change", ["--num-layers 1", "--num-layers 1 --fine-tune-type dora"])
def test_a_second_stage_with_other_layers_is_compared_with_what_it_began_from(change):
    start = ["--resume-adapter-file", "adapters/adapters.safetensors"]
    lora(*FLAGS, *start, *change.split(), "--iters", "2", "--adapter-path", "second")
    (run,) = find_runs("second")
    verdict = evaluate("second", split="valid", generate=False).verdict
    by_loss = read_best_validation(run).loss_verdict
    assert verdict.base.value == pytest.approx(by_loss.base.value, rel=1e-4)


def test_without_a_copy_the_named_file_is_the_start_until_it_changes():
    start = Path("adapters/adapters.safetensors")
    first = evaluate(start).figures
    lora(*FLAGS, "--iters", "1", "--adapter-path", "second", "--resume-adapter-file", start)
    (run,) = find_runs("second")
    (run.path / "start.safetensors").unlink()  # Version 0.3 kept none.
    assert evaluate("second").verdict.base.value == first["eval/score"]

    os.utime(start)
    results = len(list((run.path / "scores").iterdir()))
    assert evaluate("second").verdict.base.value < first["eval/score"] / 2
    assert len(list((run.path / "scores").iterdir())) == results  # It is not kept with the run.


def test_the_turns_of_a_chat_count_once_however_they_are_stored():
    animals = list(SOUNDS)
    chats = []
    for number in range(6):
        turns = [
            chat(f"no. {number} {animal}?", f"It says {SOUNDS[animal]}.") for animal in animals
        ]
        chats.append(
            [message for turn in turns[number:] + turns for message in turn["messages"]][:8]
        )
    write_rows("whole", test=[{"messages": turns} for turns in chats])
    write_rows("split", test=[{"messages": turns[:end]} for turns in chats for end in (2, 4, 6, 8)])
    whole, split = (evaluate("adapters", data=data, shots=0) for data in ("whole", "split"))
    assert split.verdict.base.examples == whole.verdict.base.examples == 6
    assert split.verdict.base.interval == pytest.approx(whole.verdict.base.interval)
    assert split.as_json()["results"][1]["by_loss"]["examples"] == 6


def test_compare_eval_and_ship_name_the_same_leader(capsys):
    """The run with the better validation loss has the worse score under this scorer."""

    def prefers_the_untrained(answer, expected):
        return answer != expected

    shutil.move("adapters", "sweep/long")
    lora(*FLAGS, "--iters", "4", "--adapter-path", "sweep/short")
    assert compare("sweep").winner.adapter_folder.name == "long"

    evaluated = evaluate("sweep", scorer=prefers_the_untrained)
    compared = compare("sweep")
    assert Path(evaluated.path).is_relative_to("sweep/short")
    assert compared.winner.adapter_folder.name == "short"
    assert compare("sweep", monitor="eval/score").winner.id == compared.winner.id
    assert compare("sweep", monitor="val_answer_loss").winner.adapter_folder.name == "long"
    shipped = ship("sweep", "out", scorer=prefers_the_untrained)
    assert shipped.adapter_score == evaluated.figures["eval/score"]


def test_equal_scores_and_seeds_are_ranked_alike_everywhere(cli):
    shutil.rmtree("adapters")
    for rate, seed in [(1e-3, 0), (1e-3, 1), (1e-4, 0), (1e-4, 1)]:
        flags = f"--iters 6 --learning-rate {rate} --seed {seed} --adapter-path sweep/{rate}-{seed}"
        lora(*FLAGS, *flags.split(), "--shots", "0")
    Path("same.py").write_text("def score(answer): return 0.5")
    folders = sorted(Path("sweep").iterdir())
    leaders = {evaluate(*order, scorer="same.py:score").path for order in (folders, folders[::-1])}
    for monitor in (None, "eval/score"):
        compared = compare("sweep", monitor=monitor)
        assert leaders == {str(compared.winner.best.path)}
        assert compared.outcome == "tie"
    assert len(json.loads(cli("compare", "sweep", "--json"))["seed_groups"]) == 2
