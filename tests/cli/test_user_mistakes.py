"""Common mistakes on the command line, and whether the advice for them works."""

import contextlib
import json
import shlex
import shutil
from pathlib import Path

import pytest

from mlx_report import find_runs
from mlx_report.cli import main
from mlx_report.views.notification import format_end_notification
from tests.support.processes import Job, after_step, lora
from tests.support.runs import store

FLAGS = "--model model --data data --train --num-layers 2 --iters 4 --learning-rate 1e-3".split()


@pytest.fixture
def project(tiny):
    shutil.copytree(tiny, ".", dirs_exist_ok=True)


def command_after(label, output):
    return shlex.split(output.partition(label)[2].strip().splitlines()[0])


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_a_resume_from_another_folder_leaves_the_advice_true(cli):
    lora(*FLAGS)
    shutil.copytree("adapters", "twin")
    Path("elsewhere").mkdir()
    with contextlib.chdir("elsewhere"):
        Job("mlx_report.cli", ["resume", "../adapters", "--iters", "6"]).wait()
    program, *words = command_after("Try: ", cli("show", "adapters"))
    Job(program, [*words, "--max-tokens", "1"]).wait()
    assert list(json.loads(cli("compare", "--json"))["differences"]) == ["iters"]


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_the_end_is_short_and_names_this_run_among_others():
    first, second = (lora(*FLAGS, "--seed", seed).output.split("\n\n")[-1] for seed in (1, 2))
    starts = [line.split()[0] for line in first.splitlines() if line[0] not in " !"]
    assert starts == ["Verdict:", "Weights:", "Page:", "Next:"]
    assert "Weights: adapters/best (step 4)" in first
    assert command_after("Next: ", first) == ["mlx_report", "eval", "adapters"]
    assert command_after("Next: ", second)[2] == str(find_runs()[1].path)


@pytest.mark.usefixtures("project")
def test_untrained_weights_are_not_offered(cli):
    stopped = lora(*FLAGS, setup=after_step(2, "os.kill(os.getpid(), 15)"), code=143).output
    shown = cli("show")
    assert "Weights:" not in stopped + shown
    assert "at step 0, before any training" in shown
    assert "Try:" not in stopped + shown


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_a_forgotten_resume_is_pointed_out_and_the_command_works(cli):
    lora(*FLAGS, "--save-every", "1", setup=after_step(3, "os.kill(os.getpid(), 9)"), code=-9)
    (crashed,) = find_runs()
    assert format_end_notification(crashed)[1].endswith(f"mlx_report resume {crashed.id[-6:]}")
    again = command_after("interrupted run instead: ", lora(*FLAGS).output)
    assert again == ["mlx_report", "resume", str(crashed.path)]
    Job(
        "mlx_report.cli", command_after("may still improve. To continue: ", cli("compare"))[1:]
    ).wait()
    assert [run.status for run in find_runs()] == ["finished"] * 2
    assert "was interrupted" not in cli("compare")


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_a_run_that_only_got_worse_is_not_sent_on_to_eval():
    lora(*FLAGS, "--iters", "60", "--adapter-path", "good")
    start = ["--resume-adapter-file", "good/adapters.safetensors"]
    shown = " ".join(lora(*FLAGS, *start, "--learning-rate", "1").output.split())
    assert not find_runs("adapters")[0].verdict.is_worth_shipping
    assert "mlx_report eval" not in shown


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_a_resume_with_no_checkpoint_points_to_the_last_save():
    kill = after_step(3, "os.kill(os.getpid(), 9)")
    flags = ["--no-checkpoints", "--save-every", "2", "--steps-per-report", "1"]
    lora(*FLAGS, *flags, setup=kill, code=-9)
    refusal = Job("mlx_report.cli", ["resume", "adapters", "--iters", "8"]).wait(2).output
    Job("mlx_report.cli", command_after("from the weights of step 2: ", refusal)[1:]).wait()
    crashed, going_on = (run.series("val_loss")[1][0] for run in find_runs())
    assert [run.adapter_folder.name for run in find_runs()] == ["adapters", "adapters-2"]
    assert going_on < crashed


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("check --write clean", "check needs --model and --data"),
        ("check --model model --data ./dta", "--data ./dta does not exist; did you mean data?"),
        ("check --model modell --data data", "a Hugging Face Hub name; did you mean model?"),
        ("lora --train --learning_rate 1", "did you mean --learning-rate?"),
        ("lora --train --lr 1", "did you mean --learning-rate?"),
        ("lora --train --iterations 5", "did you mean --iters?"),
        ("lora --train --adapter-dir a", "did you mean --adapter-path?"),
        pytest.param("vlm --rank 8", "did you mean --lora-rank?", marks=pytest.mark.external),
        pytest.param(
            "vlm --output-dir a", "did you mean --output-path?", marks=pytest.mark.external
        ),
        ("lora --train --colour", "unrecognized arguments: --colour\n"),
        ("eval adapters --fuse", "--fuse (see mlx_report eval --help)"),
    ],
)
def test_a_slip_is_named(command, message, capsys, caplog):
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err + caplog.text


@pytest.mark.usefixtures("project")
def test_a_clean_copy_is_not_advised_again(capsys):
    Path("data/valid.jsonl").rename("data/val.jsonl")
    with Path("data/train.jsonl").open("a") as file:
        file.write("{\n")
    assert main(["check", *FLAGS, "--write", "clean"]) == 1
    shown = capsys.readouterr().out
    assert "line 65" in shown
    assert "--write" not in shown
    assert "Rename" not in shown
    assert main(["check", *FLAGS, *command_after("Next: train with ", shown)]) == 0


@pytest.mark.usefixtures("project")
def test_the_advice_after_a_copy_keeps_the_settings_that_it_was_made_for(cli):
    flags = ["--mask-prompt", "--max-seq-length", "4096", "--batch-size", "2"]
    shown = cli("check", "--model", "model", "--data", "data", *flags, "--write", "clean")
    assert command_after("Next: train with ", shown) == ["--data", "clean", *flags]


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_a_quick_look_at_other_rows_costs_no_result(cli):
    lora(*FLAGS)
    cli("eval", "adapters")
    glance = cli("eval", "adapters", "--split", "valid", "--examples", "2", "--no-generate")
    assert "too few examples to tell" in glance
    assert json.loads(cli("show", "--json"))["evaluation"]["loss"]["examples"] == 8


@pytest.mark.slow
@pytest.mark.usefixtures("_in_a_learned_project")
def test_the_next_commands_lead_from_a_sweep_to_a_shipment(cli):
    lora(*FLAGS, "--adapter-path", "short")
    assert "Next:" not in cli("eval", "short")
    evaluate = command_after("Next: ", cli("compare", "."))
    ship = command_after("Next: ", cli(*evaluate[1:], "--split", "valid"))
    assert Path(ship[2]).parts[0] == "adapters"
    assert "Verified" in cli(*ship[1:])


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_a_shared_page_has_no_command_for_the_runs_that_were_cut_short(cli):
    for rate, step in (("1e-5", 3), ("1e-3", 2)):
        stop = after_step(step, "os.kill(os.getpid(), 15)")
        lora(*FLAGS, "--learning-rate", rate, setup=stop, code=143)
    store(status="failed")
    lora(*FLAGS, "--iters", "12", "--steps-per-eval", "4", "--learning-rate", "3e-4")
    cli("html", "--share")
    page = Path("report.html").read_text()
    assert "Train for longer." in page
    assert "may still improve." in page
    assert "before the first step." in page
    assert "mlx_report resume" not in page
    assert "mlx_report clean" not in page
