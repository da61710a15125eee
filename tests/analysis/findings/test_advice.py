"""Each finding's advice is followed on a real fine-tune, and the next run has to be better."""

import contextlib
import functools
import itertools
import random
import shlex
from pathlib import Path

import pytest

from examples.tiny import pretrain
from mlx_report import evaluate, find_runs
from mlx_report.analysis.findings.rules import diagnose_run
from mlx_report.analysis.stored_results import read_verdict
from tests.support.processes import Job, lora
from tests.support.tiny import SOUNDS, make_model, write_rows

FLAGS = "--train --mask-prompt --num-layers 2 --steps-per-eval 40 --shots 0 --no-system-metrics"
DEFAULTS = "--model ../model --data ../clean --iters 200 --learning-rate 1e-3"
ANIMALS = list(SOUNDS)


def write_data(folder, mislabel):
    """Write questions about animals. `mislabel` picks the animal of each training answer."""
    kinds = map("".join, itertools.product("bdfmprstvw", ["ib", "ed", "ot", "ay", "un"]))
    questions = random.Random(0).sample(list(itertools.product(kinds, ANIMALS)), 280)

    def make_row(kind, animal, answer):
        return {"prompt": f"{kind} {animal}?", "completion": f"It says {SOUNDS[answer]}."}

    train = [make_row(kind, animal, mislabel(animal)) for kind, animal in questions[:220]]
    valid = [make_row(kind, animal, animal) for kind, animal in questions[220:]]
    write_rows(folder, train=train, valid=valid)


class Trial:
    """A fine-tune in a folder of its own, so that no similar run gives its learning rate away."""

    def __init__(self, folder, flags):
        self.folder = folder
        folder.mkdir()
        with contextlib.chdir(folder):
            self.output = lora(*f"{FLAGS} {DEFAULTS} {flags}".split(), code=None).output
            self.findings = {item.kind: item for item in diagnose_run(find_runs()[0])}
        (self.run,) = find_runs(folder)
        self.accuracy = read_verdict(self.run).base.tuned
        self.loss = self.run.best.value
        self.next_step = self.output.splitlines()[-1].removeprefix("Next: ")

    def follow(self, command):
        """Run a printed command, and return the run that it trained."""
        program, *arguments = shlex.split(command)
        assert program == "mlx_report"
        with contextlib.chdir(self.folder):
            Job("mlx_report.cli", arguments).wait()
        return find_runs(self.folder)[-1]


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """Return a function that trains with some flags, once for all tests."""
    project = tmp_path_factory.mktemp("advice")
    pretrain(make_model(project / "model"))
    make_model(project / "random-model")
    rng = random.Random(0)
    mislabellers = {
        "clean": lambda animal: animal,
        "shuffled": lambda animal: rng.choice(ANIMALS),
        "dead": lambda animal: "cow" if animal == "owl" else animal,
        "noisy": lambda animal: rng.choice(ANIMALS) if rng.random() < 0.4 else animal,
    }
    for name, mislabel in mislabellers.items():
        write_data(project / name, mislabel)
    folders = (project / f"trial-{number}" for number in itertools.count())
    return functools.cache(lambda flags="": Trial(next(folders), flags))


TOO_HIGH = "--model ../random-model --learning-rate 3e-2 --iters 120"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "flags", "is_lower"),
    [
        ("high_learning_rate", TOO_HIGH, True),
        ("low_learning_rate", "--model ../random-model --learning-rate 1e-5 --iters 80", False),
        ("divergence", "--learning-rate 3e-2 --iters 80", True),
    ],
)
def test_the_printed_command_fixes_the_learning_rate(kind, flags, is_lower, train):
    first = train(flags)
    assert kind in first.findings
    second = first.follow(first.next_step)
    assert second.adapter_folder != first.run.adapter_folder
    assert (second.config["learning_rate"] < first.run.config["learning_rate"]) == is_lower
    assert second.best.value < 0.8 * first.loss
    assert kind not in [finding.kind for finding in diagnose_run(second)]


@pytest.mark.slow
def test_a_lower_loss_with_no_correct_answer_blames_only_the_learning_rate(train):
    trial = train(TOO_HIGH)
    assert trial.loss < trial.run.series("val_answer_loss")[1][0]
    assert trial.accuracy == 0
    assert list(trial.findings) == ["high_learning_rate"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "data"),
    [("confused_label", "dead"), ("suspect_labels", "noisy"), ("format_only", "shuffled")],
)
def test_correcting_the_labels_helps(kind, data, train):
    first = train(f"--data ../{data}")
    assert kind in first.findings
    assert "still_improving" not in first.findings
    assert first.next_step in str(first.findings[kind].advice)
    corrected = train()
    assert corrected.accuracy > first.accuracy
    assert [finding for finding in corrected.findings.values() if finding.alarm] == []
    assert corrected.next_step == "mlx_report eval adapters"


@pytest.mark.slow
def test_the_printed_command_trains_for_longer(train):
    first = train("--model ../random-model --learning-rate 1e-4 --iters 120")
    (action,) = first.findings["still_improving"].advice.actions
    assert action.command == "mlx_report resume adapters --iters 240"
    assert first.follow(action.command).best.value < 0.9 * first.loss


@pytest.mark.slow
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_training_for_longer_completes_a_partly_learned_task(is_shuffled, train, tmp_path):
    """An answer has an animal's sound, which is quick to learn, and a code, which is slow."""
    rng = random.Random(0)
    codes = {letter: "".join(rng.choices("abcdefgh", k=3)) for letter in "bdfmprstvwgkjlnz"}
    endings = ["ib", "ed", "ot", "ay"]
    questions = rng.sample(list(itertools.product(codes, endings, ANIMALS)), 380)
    prompts = [f"{letter}{ending} {animal}?" for letter, ending, animal in questions]
    answers = [f"{SOUNDS[animal]} {codes[letter]}" for letter, _, animal in questions]
    if is_shuffled:
        rng.shuffle(answers)
    rows = [{"prompt": p, "completion": a} for p, a in zip(prompts, answers, strict=True)]
    write_rows("codes", train=rows[:320], valid=rows[320:])
    first = train(f"--data {tmp_path / 'codes'} --iters 120")
    assert ("partly_learned" in first.findings) == (not is_shuffled)
    if is_shuffled:
        return
    findings = evaluate(first.run).as_json()["results"][1]["findings"]
    assert [finding["kind"] for finding in findings] == ["partly_learned"]
    assert first.next_step == "mlx_report resume adapters --iters 240"
    second = first.follow("mlx_report resume adapters --iters 1920")  # That advice, four times.
    assert read_verdict(second).outcome == "better"
    assert "partly_learned" not in [finding.kind for finding in diagnose_run(second)]


@pytest.mark.slow
def test_a_new_format_for_what_the_base_knew_is_not_partly_learned(train, tmp_path):
    """The first stage learns the sounds, and the second adds only a word. The codes are random."""
    rng = random.Random(0)
    questions = rng.sample(list(itertools.product(range(100), ANIMALS)), 380)
    for folder, ending in {"first": "", "second": " ok"}.items():
        rows = [
            {
                "prompt": f"{folder[0]}{number} {animal}?",
                "completion": f"{SOUNDS[animal]} {''.join(rng.choices('abcdefgh', k=3))}{ending}",
            }
            for number, animal in questions
        ]
        write_rows(folder, train=rows[:320], valid=rows[320:])
    first = train(f"--data {tmp_path / 'first'} --iters 320")
    weights = first.run.best.path / "adapters.safetensors"
    second = train(f"--data {tmp_path / 'second'} --iters 40 --resume-adapter-file {weights}")
    assert second.loss < 0.8 * second.run.series("val_answer_loss")[1][0]
    assert "partly_learned" in first.findings
    assert "partly_learned" not in second.findings


@pytest.mark.slow
def test_early_stopping_and_more_data_help_against_overfitting(train, tmp_path):
    noisy = train().folder.parent / "noisy"
    splits = {name: Path(noisy, f"{name}.jsonl").read_text() for name in ("train", "valid")}
    write_rows("few", train=splits["train"].splitlines()[:48], valid=splits["valid"].splitlines())
    flags = f"--data {tmp_path / 'few'} --iters 300 --steps-per-eval 20"
    first = train(flags)
    assert "--early-stop 2" in first.findings["overfitting"].advice.words
    stopped = train(f"{flags} --early-stop 2")
    assert first.run.best.step > 0
    assert stopped.run.summary.step < first.run.summary.step
    assert stopped.loss == first.loss
    assert train("--data ../noisy").loss < first.loss
