"""Verdicts on real fine-tunes and on shuffled-label runs. A benchmark measures the error rates."""

import json
import random
import shlex
import shutil
from pathlib import Path

import pytest

from benchmarks.shuffled_labels import TASKS, write_task
from mlx_report import find_runs
from mlx_report.analysis.stored_results import read_best_validation
from mlx_report.cli import main
from tests.support.processes import after_step, lora
from tests.support.tiny import chat, one_at_a_time, write_rows

SIZES = {"train": 120, "valid": 80, "test": 80}
LEARNING_FLAGS = (
    "--fine-tune-type full --num-layers 2 --learning-rate 3e-3 --iters 200 --steps-per-eval 50"
)


@pytest.fixture
def train(tiny_args):
    flags = [*tiny_args, *LEARNING_FLAGS.split(), "--data", "data", "--save-every", "100"]
    return lambda *more, **options: lora(*flags, "--steps-per-report", "100", *more, **options)


def read_verdict(cli, *words):
    return json.loads(cli("show", *words, "--json"))["verdict"]


def run_eval(cli):
    """Evaluate `adapters`, and return the adapter's result."""
    return json.loads(cli("eval", "adapters", "--json"))["results"][-1]


def get_baseline_outcomes(verdict):
    return {baseline["name"]: baseline["outcome"] for baseline in verdict["controls"]}


@pytest.mark.slow
@pytest.mark.parametrize("masking", [[], ["--mask-prompt"]])
@pytest.mark.parametrize("task", TASKS)
def test_shuffled_label_run_beats_the_base_but_is_not_better_and_fails_to_ship(
    task, masking, train, cli
):
    write_task("data", task, 0, is_shuffled=True, sizes=SIZES)
    output = train(*masking, "--iters", "100").output
    for verdict in (read_verdict(cli), run_eval(cli)):
        assert verdict["outcome"] != "better"
        assert verdict["against"] == "blind"
        assert get_baseline_outcomes(verdict)["base"] == "better"
    assert "has not learned the task" in output or "not clearly better" in output
    if task != "free text":
        assert "--learning-rate" not in output  # It gives valid labels, so the data are to blame.
    assert main(["ship", "adapters", "-o", "out"]) == 1


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_run_that_learns_beats_all_three_baselines(task, train, cli):
    write_task("data", task, 0, is_shuffled=False, sizes=SIZES)
    train("--mask-prompt")
    all_three = dict.fromkeys(("base", "prompted", "blind"), "better")
    verdict = read_verdict(cli)
    assert get_baseline_outcomes(verdict) == all_three
    assert verdict["picked_from"] == 5
    assert get_baseline_outcomes(run_eval(cli)) == all_three


@pytest.mark.slow
@pytest.mark.parametrize("row", ["greeted", "two_jobs"])
def test_answers_given_away_by_an_earlier_turn_or_system_prompt_are_no_gain(row, train, cli):
    choose = random.Random(0).choice

    def greeted(n):
        turns = chat(f"Hi {n}", "Hello"), chat(f"{n}?", choose(["spam", "ham"]))
        return {"messages": [turn for exchange in turns for turn in exchange["messages"]]}

    def two_jobs(n):
        system, labels = [("Pet?", ["yes", "no"]), ("Colour:", ["red", "blue"])][n % 2]
        return chat(f"{n}?", choose(labels), system)

    make_row = {"greeted": greeted, "two_jobs": two_jobs}[row]
    rows = [make_row(n) for n in range(360)]
    write_rows(train=rows[:120], valid=rows[120:240], test=rows[240:])
    train()
    for verdict in (read_verdict(cli), run_eval(cli)):
        assert get_baseline_outcomes(verdict)["base"] == "better"
        assert get_baseline_outcomes(verdict)["blind"] != "better"


@pytest.mark.slow
def test_a_field_that_is_guessed_is_named(train, cli):
    choose = random.Random(0).choice
    pets = [choose(["cat", "dog"]) for _ in range(240)]
    rows = [
        chat(f"{n} {pet}", json.dumps({"p": pet, "s": choose([0, 1])}))
        for n, pet in enumerate(pets)
    ]
    write_rows(train=rows[:160], valid=rows[160:200], test=rows[200:])
    train("--mask-prompt")
    result = run_eval(cli)
    assert {field["name"]: field["is_guessed"] for field in result["fields"]} == {
        "s": True,
        "p": False,
    }
    assert sum(field["right"] for field in result["fields"]) / 2 == pytest.approx(result["score"])


def test_suggested_generate_command_formats_the_prompt_like_the_rows(tiny_args, cli):
    rows = [{"text": f"q{n} => a{n}"} for n in range(16)]
    write_rows(train=rows[:8], valid=rows[8:])
    lora(*tiny_args, "--data", "data")
    assert "--ignore-chat-template --prompt 'Hello=>'" in cli("show")


@pytest.mark.slow
def test_best_is_chosen_by_answer_loss_and_masked_runs_compare_with_unmasked(tiny, tiny_args, cli):
    for name, masking in {"whole": [], "masked": ["--mask-prompt"]}.items():
        lora(*tiny_args, *masking, "--adapter-path", name)
        (run,) = find_runs(name)
        reference = one_at_a_time(
            tiny / "model", run.best.path, tiny / "data/valid.jsonl", masked=True
        )
        assert run.best.value == pytest.approx(
            reference[:, 0].sum() / reference[:, 1].sum(), rel=1e-4
        )
        assert run.best.val_loss == dict(zip(*run.series("val_loss"), strict=True))[run.best.step]
    assert json.loads(cli("compare", "--json"))["examples"] == 8


def test_few_shot_baseline_matches_an_unbatched_calculation(tiny, tiny_args, cli):
    rows = [chat(f"q{n}", f"a{n}") for n in range(8)]
    write_rows(train=rows[:1] * 4, valid=rows[4:])
    lora(*tiny_args, "--data", "data", "--iters", "1", "--instruction", "Count.")
    shot = chat("Count.\n\nq0", "a0")["messages"]
    write_rows("plain", valid=[{"messages": shot + row["messages"]} for row in rows[4:]])
    nll, tokens, _ = one_at_a_time(tiny / "model", None, "plain/valid.jsonl", masked=True).sum(0)
    few_shot = read_best_validation(find_runs()[0]).loss_verdict.get_baseline("prompted")
    assert few_shot.value == pytest.approx(nll / tokens, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "flags", "left_out"),
    [
        (lambda n: {"text": f"note {n}"}, [], {"prompted", "blind"}),
        (lambda n: chat("A poem", f"poem {n}"), [], {"blind"}),
        (lambda n: chat(f"q{n}", f"a{n}"), ["--shots", "0"], {"prompted"}),
        (lambda n: chat(f"q{n}", f"a{n}"), ["--max-seq-length", "20"], {"prompted"}),
        (lambda n: {"text": f"q{n} => a{n}"}, [], set()),
    ],
)
def test_inapplicable_baseline_is_skipped_and_named(row, flags, left_out, tiny_args, cli):
    write_rows(train=map(row, range(8)), valid=map(row, range(8, 16)))
    output = lora(*tiny_args, "--data", "data", *flags).output
    verdict = read_verdict(cli)
    assert (
        verdict["left_out"].keys()
        == left_out
        == {"base", "prompted", "blind"} - {*get_baseline_outcomes(verdict)}
    )
    assert output.count("baseline skipped") == len(left_out)


@pytest.mark.slow
def test_killed_run_has_no_outcome_until_the_shuffled_baseline_is_measured(train, cli):
    write_task("data", "free text", 0, is_shuffled=False, sizes=SIZES)
    train(setup=after_step(160, "os.kill(os.getpid(), 9)"), code=-9)
    verdict = read_verdict(cli)
    assert verdict["outcome"] is None
    assert set(get_baseline_outcomes(verdict).values()) == {"better"}
    shutil.copytree("adapters", "cut-short")
    cli("eval", "cut-short", "--no-generate")
    assert read_verdict(cli, "cut-short")["conclusion"] == "task_not_scored"
    train("--resume")
    assert read_verdict(cli, "adapters")["outcome"] == "better"


def test_a_best_step_that_was_not_validated_still_leaves_a_whole_verdict(tiny_args, cli):
    write_task("data", "free text", 0, is_shuffled=False, sizes={"train": 16, "valid": 8})
    lora(*tiny_args, "--data", "data", "--monitor", "train_loss", "--mode", "max")
    assert find_runs()[0].best.step == 5
    assert "blind" in get_baseline_outcomes(read_verdict(cli))


@pytest.mark.slow
def test_a_scorer_chooses_the_best_and_changes_no_weights(train, cli):
    write_task("data", "labels", 0, is_shuffled=False, sizes=SIZES | {"valid": 32})
    Path("my.py").write_text("def score(answer, expected): return answer == expected")
    flags = ["--mask-prompt", "--grad-checkpoint"]
    train(*flags, "--adapter-path", "plain")
    train(*flags, "--scorer", "my.py:score", "--iters", "100")
    train(*flags, "--scorer", "my.py:score", "--resume")
    (run,) = find_runs("adapters")
    steps, scores = run.series("val_score")
    assert run.best.key == "val_score"
    assert run.best.step == steps[scores.argmax()]
    assert scores.tolist() == run.series("val_answer_accuracy")[1].tolist()
    assert scores.max() > 0.9
    assert (
        Path("plain/adapters.safetensors").read_bytes()
        == Path("adapters/adapters.safetensors").read_bytes()
    )
    verdict = read_verdict(cli, "adapters")
    assert verdict["outcome"] == "better"
    assert verdict["best"] == scores.max()
    assert main(["ship", "adapters", "-o", "out"]) == 2  # No other scorer stands in for it.
    assert main(shlex.split(cli("show", "adapters").rpartition("Next: mlx_report")[2])) == 0
    Path("my.py").write_text("def score(answer, expected): return -len(answer)")
    train(*flags, "--scorer", "my.py:score", "--resume", "--iters", "210", code=2)


def test_failing_scorer_is_refused_at_the_start_but_only_warns_later(tiny_args):
    Path("my.py").write_text("import os\ndef score(answer): return 1 / (not os.path.exists('bad'))")
    flags = [*tiny_args, "--scorer", "my.py:score"]
    assert "cannot score the task" in lora(*flags, setup=after_step(12, "open('bad', 'w')")).output
    assert "ZeroDivisionError" in lora(*flags, "--adapter-path", "other", code=2).output
    assert not list(Path("other").rglob("*.safetensors"))


COUNT_PASSES = """
    import json, sys
    from mlx_lm.models import llama
    stock = llama.Model.__call__
    def counted(self, tokens, *more, **options):
        with open("passes.jsonl", "a") as file:
            print(json.dumps([self.training, *tokens.shape]), file=file)
        return stock(self, tokens, *more, **options)
    llama.Model.__call__ = counted
"""


def train_and_count_tokens(*arguments):
    """Return how many tokens went through the model before the first step, and after it."""
    Path("passes.jsonl").unlink(missing_ok=True)
    lora(*arguments, setup=COUNT_PASSES)
    passes = [json.loads(line) for line in Path("passes.jsonl").read_text().splitlines()]
    first_step = [is_training for is_training, *_ in passes].index(True)
    tokens = [0 if is_training else rows * width for is_training, rows, width in passes]
    return sum(tokens[:first_step]), sum(tokens[first_step:])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_baselines_are_measured_after_training_and_once_for_each_base(kind, tiny_args):
    flags = [*tiny_args, "--iters", "2", "--fine-tune-type"]
    before, after = train_and_count_tokens(*flags, kind, "--adapter-path", "first")
    assert before < 8 * 32  # one validation
    _, after_again = train_and_count_tokens(*flags, kind, "--adapter-path", "second")
    assert after_again < after - 200  # The few-shot prompt alone is longer than that.

    # A full fine-tune cannot restore its base, so it measures the same baselines first.
    lora(*flags, "full", "--adapter-path", "full")
    runs = [find_runs(name)[0] for name in ("first", "second", "full")]
    verdicts = [read_best_validation(run).loss_verdict for run in runs]
    values = [[baseline.value for baseline in verdict.controls[:2]] for verdict in verdicts]
    assert values[0] == values[1] == pytest.approx(values[2], rel=1e-4)


def test_a_run_that_is_interrupted_in_its_final_evaluation_resumes_to_the_same_end(tiny_args):
    interrupt = """
        from mlx_report.integrations.mlx_lm.generation import GreedyGenerator
        def interrupt(*_):
            raise KeyboardInterrupt
        GreedyGenerator.run_batch = interrupt
    """
    flags = [*tiny_args, "--iters", "4", "--grad-accumulation-steps", "2"]
    lora(*flags, setup=interrupt, code=130)
    assert find_runs("adapters")[0].verdict.awaits_baselines
    lora(*flags, "--resume")
    lora(*flags, "--adapter-path", "whole")
    resumed, whole = (find_runs(name)[0] for name in ("adapters", "whole"))
    assert not resumed.verdict.rests_on_loss
    assert resumed.verdict == whole.verdict
    assert (
        Path("whole/adapters.safetensors").read_bytes()
        == Path("adapters/adapters.safetensors").read_bytes()
    )


def test_the_final_answers_are_spread_over_the_conversations(tiny_args):
    def conversation(n):
        turns = [chat(f"{n}.{turn}?", f"{turn}") for turn in range(4)]
        return {"messages": [message for turn in turns for message in turn["messages"]]}

    write_rows(train=map(conversation, range(8)), valid=map(conversation, range(8, 16)))
    budget = """
        from mlx_report.training import eval_callback
        eval_callback._FINAL_TOKEN_BUDGET = 300
    """
    lora(*tiny_args, "--data", "data", "--iters", "1", "--shots", "0", setup=budget)
    validation = read_best_validation(find_runs()[0])
    assert len(validation.task.questions) == validation.verdict.base.examples == 8
    assert {sample.expected for sample in validation.task.questions} == {"0", "1", "2", "3"}


@pytest.mark.slow
def test_a_second_stage_that_learns_nothing_is_not_said_to_lack_the_format(tiny_args, cli):
    lora(*tiny_args, "--iters", "1", "--adapter-path", "first")
    start = ["--resume-adapter-file", "first/adapters.safetensors"]
    lora(*tiny_args, *start, "--iters", "1", "--learning-rate", "1e-9")
    assert run_eval(cli)["findings"] == []
