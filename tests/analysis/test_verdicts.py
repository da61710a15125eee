"""What `show` and `compare` conclude from stored scores."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from mlx_report.analysis.measurement import Measurement, Part
from mlx_report.analysis.ranking import Entrant, rank
from mlx_report.utils.metrics import NLL, SCORE
from tests.support.runs import example_losses, store
from tests.support.tiny import edit_json

START = np.random.default_rng(0).lognormal(0.4, 0.5, 60)


def noisy(change, seed, count=60):
    return START[:count] + change + np.random.default_rng(seed).normal(0, 0.1, count)


def trained(name, losses, config=None, **options):
    start = example_losses(START[: len(losses)] + 1, **options)
    return store(name, config=config, examples={0: start, 10: example_losses(losses, **options)})


def words(output):
    return " ".join(output.split())


@pytest.mark.parametrize(
    ("change", "outcome", "said"),
    [(0, "better", "better than"), (1, "tie", "no better than"), (2, "worse", "worse than")],
)
def test_a_run_against_its_starting_weights(cli, change, outcome, said):
    trained("a", losses := noisy(change, 1))
    found = json.loads(cli("show", "--json"))["verdict"]
    assert (found["outcome"], found["examples"], found["step"]) == (outcome, 60, 10)
    assert [found["start"], found["best"]] == pytest.approx([START.mean() + 1, losses.mean()])
    assert found["interval"][0] < change - 1 < found["interval"][1]
    shown = words(cli("show"))
    assert f"Verdict: {said} the base" in shown and "rests on loss alone" in shown
    assert "too few" not in shown and "leaked" not in shown
    cli("html")
    assert f"{said} the base" in Path("report.html").read_text()


def test_leaked_examples_are_left_out_and_counted(cli):
    losses = np.append([0.0] * 50, START[50:] + 1.5)  # It is better only at what it has seen.
    trained("a", losses, leaked=50)
    found = json.loads(cli("show", "--json"))["verdict"]
    assert (found["outcome"], found["examples"], found["leaked"]) == ("worse", 10, 50)
    assert found["too_few"] and found["best"] == pytest.approx(losses[50:].mean())
    assert "too few" in words(cli("show")) and "50 rows that leaked" in words(cli("show"))


def test_with_only_leaked_examples_there_is_no_verdict_and_no_win(cli):
    trained("a", noisy(0, 1), leaked=60), trained("b", noisy(0.5, 1), leaked=60)
    assert json.loads(cli("show", "--json"))["verdict"] is None and "No verdict" in cli("show")
    assert json.loads(cli("compare", "--json"))["outcome"] == "unmeasured"


def test_a_run_without_scores_has_no_verdict_and_its_lead_is_untested(cli):
    store("old", val_loss=[2, 1])
    assert json.loads(cli("show", "--json"))["verdict"] is None
    trained("new", noisy(0, 1))
    compared = json.loads(cli("compare", "--json"))
    assert (compared["outcome"], compared["interval"]) == ("unmeasured", None)
    assert "no scores by example for old" in words(cli("compare"))


def test_a_copy_is_listed_but_is_no_rival_and_no_repeat(cli):
    trained("a", noisy(0, 1), {"seed": 0})
    rival = trained("b", noisy(0.3, 2), {"seed": 1})
    before = json.loads(cli("compare", "--json"))
    shutil.copytree("a", "copy")
    after = json.loads(cli("compare", "--json"))
    assert [run["name"] for run in after["runs"]] == ["a", "a", "b"] and after["rival"] == rival.id
    assert all(after[key] == before[key] for key in ("outcome", "interval", "seed_groups"))
    shown = words(cli("compare", "a", "copy"))
    assert "a in copy is a copy of a in a" in shown and "lead" not in shown and "Tie" not in shown


@pytest.mark.parametrize(
    "series", [{"val_loss": [3, 2]}, {"examples": {10: example_losses(START)}}]
)
def test_neither_of_two_equal_runs_leads(cli, series):
    store("a", **series), store("b", **series)
    shown = words(cli("compare"))
    assert "is level with b" in shown and "lead" not in shown and "Winner" not in shown


def test_damaged_scores_cost_only_the_verdict(cli, caplog):
    run = trained("a", noisy(0, 1))
    next((run.path / "scores").iterdir()).write_text("[1, 2")
    assert json.loads(cli("show", "--json"))["verdict"] is None and "damaged" in caplog.text


def test_a_clear_lead_wins_and_a_narrow_one_ties(cli):
    trained("a", noisy(0, 1))
    trained("b", noisy(0.2, 2))
    compared = json.loads(cli("compare", "--json"))
    assert (compared["outcome"], compared["winner"]["name"]) == ("win", "a")
    assert compared["interval"][0] < -0.2 < compared["interval"][1] < 0
    assert "Winner: a" in cli("compare")
    trained("c", noisy(0.03, 3))
    shown = words(cli("compare"))
    assert "Tie: a leads" in shown and "closest rival, c" in shown and "Winner" not in shown
    assert "allowing for 3 runs" in shown and "examples would settle it" in shown


def test_easier_examples_do_not_win(cli):
    store("more", examples={10: example_losses([*noisy(0, 1, 30), *[9] * 30])})
    store("fewer", examples={10: example_losses(noisy(0.3, 2, 30))})
    compared = json.loads(cli("compare", "--json"))
    assert (compared["winner"]["name"], compared["outcome"]) == ("more", "win")
    assert compared["examples"] == 30 and "fewer has the best reported" in compared["warnings"][0]


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        ({"model": "other/model"}, {}, "models"),
        ({"mask_prompt": True}, {"form": 1}, "prompt masking"),
        ({"data": "elsewhere"}, {"first": 100}, "validation data"),
    ],
)
def test_unlike_runs_have_no_winner(cli, config, options, cause):
    usual = {"model": "some/model", "mask_prompt": False, "data": "data"}
    trained("a", noisy(0, 1), usual)
    trained("b", noisy(0.5, 2), usual | config, **options)
    assert json.loads(cli("compare", "--json"))["outcome"] == "not_comparable"
    shown = cli("compare")
    assert f"Not comparable: these runs have different {cause}." in shown and "Winner" not in shown
    cli("html")
    assert "Winner" not in Path("report.html").read_text()


def test_two_paths_to_a_model_and_a_limit_that_cuts_nothing_change_nothing(cli):
    Path("model").mkdir()
    Path("link").symlink_to("model")
    trained("a", noisy(0, 1), {"model": "./model", "max_seq_length": 512})
    trained("b", noisy(0.5, 2), {"model": str(Path("link").absolute()), "max_seq_length": 1024})
    compared = json.loads(cli("compare", "--json"))
    assert (compared["outcome"], list(compared["differences"])) == ("win", ["max_seq_length"])


def test_a_lucky_seed_is_no_win(cli):
    for seed, luck in enumerate([-0.3, 0.3]):
        trained(f"a{seed}", noisy(luck, seed), {"seed": seed, "rate": 1, "sample_rows": seed})
    assert "the luck of training" in words(cli("compare"))
    for seed, luck in enumerate([0, 0.2]):
        trained(f"b{seed}", noisy(luck, seed + 2), {"seed": seed, "rate": 2})
    compared = json.loads(cli("compare", "--json"))
    assert (compared["outcome"], list(map(len, compared["seed_groups"]))) == ("tie", [2, 2])
    assert json.loads(cli("compare", "a0", "b0", "--json"))["outcome"] == "win"


def test_more_examples_are_not_advised_where_the_seeds_are_too_few(cli):
    for name, change, seed, rate in [("a", 0, 0, 1), ("b", 0.1, 1, 1), ("c", 0.5, 0, 2)]:
        trained(name, START + change, {"seed": seed, "rate": rate})
    shown = words(cli("compare"))
    assert "More seeds might" in shown and "would settle" not in shown
    trained("d", START + 0.55, {"seed": 1, "rate": 2})
    assert "Winner: rate=1" in cli("compare")


@pytest.mark.parametrize("is_scored", [True, False])
def test_a_sweep_is_ranked_by_setting_and_not_by_its_luckiest_seed(cli, is_scored):
    for rate, values in {1: [0.005, 0.04, 0.042], 2: [0.018, 0.016, 0.017]}.items():
        for seed, value in enumerate(values):
            scores = {"examples": {10: example_losses([value] * 40)}} if is_scored else {}
            config = {"rate": rate, "seed": seed}
            store(f"r{rate}s{seed}", config=config, val_loss=[value], **scores)
    compared = json.loads(cli("compare", "--json"))
    assert [run["name"] for run in compared["runs"]][:4] == ["r2s1", "r2s2", "r2s0", "r1s0"]
    assert [each["mean"] for each in compared["settings"]] == pytest.approx([0.017, 0.029])
    assert compared["winner"]["name"] == "r2s1" and compared["warnings"] == []
    assert "rate=1 3 0.029 from 0.005 to 0.042 r1s0" in words(cli("compare"))


def test_a_seed_that_diverged_counts_against_its_setting(cli):
    for seed, (status, value) in enumerate({"finished": 1, "diverged": 5}.items()):
        store(f"wild{seed}", status, {"rate": 1, "seed": seed}, val_loss=[value])
        store(f"calm{seed}", config={"rate": 0.1, "seed": seed}, val_loss=[2 + seed])
    assert json.loads(cli("compare", "--json"))["winner"]["name"] == "calm0"


@pytest.mark.parametrize(
    "incidental",
    [
        lambda at: {"random_seed": at},
        lambda at: {"train": {"seed": at}, "save_dir": f"out/{at}"},
        lambda at: {"seed": 0},
        lambda at: {},
    ],
)
def test_repeats_are_one_setting_however_a_loop_records_them(cli, incidental):
    for at, (rate, value) in enumerate([(1, 0.2), (1, 0.6), (2, 0.3), (2, 0.31)]):
        store(f"run{at}", config={"rate": rate, **incidental(at)}, val_loss=[value])
    settings = json.loads(cli("compare", "--json"))["settings"]
    assert [each["values"] for each in settings] == [[0.3, 0.31], [0.2, 0.6]]


def test_a_setting_with_a_seed_that_gave_nothing_does_not_win(cli):
    for at, (rate, value) in enumerate([(1, 0.1), (1, np.nan), (2, 0.3), (2, 0.31)]):
        store(f"run{at}", config={"rate": rate, "seed": at}, val_loss=[value])
    assert json.loads(cli("compare", "--json"))["winner"]["name"] == "run2"
    assert "1 of 2 diverged" in words(cli("compare"))


@pytest.mark.parametrize(("recipes", "seeds"), [(2, 1), (5, 1), (2, 3)])
def test_equal_runs_seldom_win(recipes, seeds):
    random, trials, wins = np.random.default_rng(0), 1000, 0
    for _ in range(trials):
        lengths, base = np.ceil(random.lognormal(3.5, 0.8, 30)), random.lognormal(0.4, 0.5, 30)
        runs = []
        for training_config, seed in np.ndindex(recipes, seeds):
            luck = random.normal(0, 0.1) if seeds > 1 else 0
            totals = (base * random.lognormal(0, 0.15, 30) + luck) * lengths
            parts = {at: Part(totals[at], lengths[at]) for at in range(30)}
            runs.append(
                Entrant((training_config, seed), Measurement(NLL, parts), training_config, seed)
            )
        wins += rank(runs).outcome == "win"
    assert wins <= 0.05 * trials


@pytest.mark.parametrize("seeds", [1, 4])
def test_more_validations_do_not_make_an_equal_run_win(seeds):
    random = np.random.default_rng(0)
    wins = 0
    for _ in range(200):
        entrants = []
        for validations, seed in itertools.product((60, 2), range(seeds)):
            reports = random.random((validations, 100)) < 0.7
            best = reports[reports.mean(axis=1).argmax()]
            parts = {str(index): Part(float(right), 1) for index, right in enumerate(best)}
            entrants.append(
                Entrant(
                    who=(validations, seed),
                    measurement=Measurement(SCORE, parts),
                    training_config=validations,
                    seed=seed,
                    picked_from=validations,
                )
            )
        wins += rank(entrants).outcome == "win"
    assert wins <= 10


def test_compare_allows_for_how_often_the_leader_was_validated(cli):
    leader = example_losses(START)
    store("rival", examples={10: example_losses(START + np.tile([0.2, -0.1], 30))})
    store("once", examples={10: leader})
    store("often", examples={10: leader}, val_loss=dict.fromkeys(range(11, 70), 9))
    assert json.loads(cli("compare", "once", "rival", "--json"))["outcome"] == "win"
    assert json.loads(cli("compare", "often", "rival", "--json"))["outcome"] == "tie"


def test_a_trainers_own_settings_are_known_to_readers(cli):
    for beta in (0.1, 0.5):
        run = store(f"sweep/{beta}", config={"beta": beta}, val_loss=[1, beta])
        edit_json(run.path / "run.json", launcher="lm-lora")
    assert json.loads(cli("compare", "sweep", "--json"))["outcome"] == "not_comparable"
