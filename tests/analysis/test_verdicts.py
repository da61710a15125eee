"""What `show` and `compare` conclude from stored scores."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from mlx_report.analysis.measurement import ExampleScore, Measurement
from mlx_report.analysis.ranking import RankingEntry, rank_entries
from mlx_report.utils.metrics import NLL, SCORE
from tests.support.runs import example_losses, store
from tests.support.tiny import edit_json

BASE_LOSSES = np.random.default_rng(0).lognormal(0.4, 0.5, 60)


def make_losses(change, seed, count=60):
    """Return the base losses, shifted by `change` and with some noise."""
    return BASE_LOSSES[:count] + change + np.random.default_rng(seed).normal(0, 0.1, count)


def store_trained_run(name, losses, config=None, **options):
    """Store a run that starts at `BASE_LOSSES + 1`, and has `losses` at step 10."""
    start = example_losses(BASE_LOSSES[: len(losses)] + 1, **options)
    return store(name, config=config, examples={0: start, 10: example_losses(losses, **options)})


def collapse_whitespace(output):
    return " ".join(output.split())


@pytest.mark.parametrize(
    ("change", "outcome", "phrase"),
    [(0, "better", "better than"), (1, "tie", "no better than"), (2, "worse", "worse than")],
)
def test_verdict_compares_a_run_with_its_starting_weights(cli, change, outcome, phrase):
    losses = make_losses(change, 1)
    store_trained_run("a", losses)
    verdict = json.loads(cli("show", "--json"))["verdict"]
    assert (verdict["outcome"], verdict["examples"], verdict["step"]) == (outcome, 60, 10)
    assert [verdict["start"], verdict["best"]] == pytest.approx(
        [BASE_LOSSES.mean() + 1, losses.mean()]
    )
    assert verdict["interval"][0] < change - 1 < verdict["interval"][1]
    shown = collapse_whitespace(cli("show"))
    assert f"Verdict: {phrase} the base" in shown
    assert "loss without padding" in shown
    assert "too few" not in shown
    assert "leaked" not in shown
    cli("html")
    assert f"{phrase} the base" in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("factor", "outcome"), [(0.99, "better"), (0.999999, "tie"), (1.000001, "tie"), (1.01, "worse")]
)
def test_a_negligible_change_on_every_example_is_a_tie(cli, factor, outcome):
    run = store_trained_run("a", (BASE_LOSSES + 1) * factor)
    assert run.verdict.base.outcome == outcome
    assert ("0.1%" in cli("show")) == (outcome == "tie")


def test_leaked_examples_are_excluded_and_counted(cli):
    losses = np.append([0.0] * 50, BASE_LOSSES[50:] + 1.5)  # It is better only at what it has seen.
    store_trained_run("a", losses, leaked=50)
    verdict = json.loads(cli("show", "--json"))["verdict"]
    assert (verdict["outcome"], verdict["examples"], verdict["leaked"]) == ("worse", 10, 50)
    assert verdict["too_few"]
    assert verdict["best"] == pytest.approx(losses[50:].mean())
    assert "too few" in collapse_whitespace(cli("show"))
    assert "50 rows that leaked" in collapse_whitespace(cli("show"))


def test_with_only_leaked_examples_there_is_no_verdict_and_no_win(cli):
    store_trained_run("a", make_losses(0, 1), leaked=60)
    store_trained_run("b", make_losses(0.5, 1), leaked=60)
    assert json.loads(cli("show", "--json"))["verdict"] is None
    assert "No verdict" in cli("show")
    assert json.loads(cli("compare", "--json"))["outcome"] == "unmeasured"


def test_a_run_without_scores_has_no_verdict_and_its_lead_is_untested(cli):
    store("old", val_loss=[2, 1])
    assert json.loads(cli("show", "--json"))["verdict"] is None
    store_trained_run("new", make_losses(0, 1))
    compared = json.loads(cli("compare", "--json"))
    assert (compared["outcome"], compared["interval"]) == ("unmeasured", None)
    assert "no per-example scores for old" in collapse_whitespace(cli("compare"))


def test_copied_run_is_listed_but_does_not_change_the_ranking(cli):
    store_trained_run("a", make_losses(0, 1), {"seed": 0})
    runner_up = store_trained_run("b", make_losses(0.3, 2), {"seed": 1})
    before = json.loads(cli("compare", "--json"))
    shutil.copytree("a", "copy")
    after = json.loads(cli("compare", "--json"))
    assert [run["name"] for run in after["runs"]] == ["a", "a", "b"]
    assert after["rival"] == runner_up.id
    for key in ("outcome", "interval", "seed_groups"):
        assert after[key] == before[key]
    shown = collapse_whitespace(cli("compare", "a", "copy"))
    assert "a in copy is a copy of a in a" in shown
    assert "lead" not in shown
    assert "Tie" not in shown


@pytest.mark.parametrize(
    "series", [{"val_loss": [3, 2]}, {"examples": {10: example_losses(BASE_LOSSES)}}]
)
def test_neither_of_two_equal_runs_leads(cli, series):
    store("a", **series)
    store("b", **series)
    shown = collapse_whitespace(cli("compare"))
    assert "is tied with b" in shown
    assert "lead" not in shown
    assert "Winner" not in shown


def test_damaged_scores_give_a_warning_and_no_verdict(cli, caplog):
    run = store_trained_run("a", make_losses(0, 1))
    next((run.path / "scores").iterdir()).write_text("[1, 2")
    assert json.loads(cli("show", "--json"))["verdict"] is None
    assert "damaged" in caplog.text


def test_a_clear_lead_wins_and_a_narrow_one_ties(cli):
    store_trained_run("a", make_losses(0, 1))
    store_trained_run("b", make_losses(0.2, 2))
    compared = json.loads(cli("compare", "--json"))
    assert (compared["outcome"], compared["winner"]["name"]) == ("win", "a")
    assert compared["interval"][0] < -0.2 < compared["interval"][1] < 0
    assert "Winner: a" in cli("compare")
    store_trained_run("c", make_losses(0.03, 3))
    shown = collapse_whitespace(cli("compare"))
    assert "Tie: a leads" in shown
    assert "runner-up, c" in shown
    assert "Winner" not in shown
    assert "corrected for 3 runs" in shown
    assert "examples would settle it" in shown


def test_runs_are_ranked_on_their_shared_examples(cli):
    store("more", examples={10: example_losses([*make_losses(0, 1, 30), *[9] * 30])})
    store("fewer", examples={10: example_losses(make_losses(0.3, 2, 30))})
    compared = json.loads(cli("compare", "--json"))
    assert (compared["winner"]["name"], compared["outcome"]) == ("more", "win")
    assert compared["examples"] == 30
    assert "fewer has the best reported" in compared["warnings"][0]


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        ({"model": "other/model"}, {}, "models"),
        ({"mask_prompt": True}, {"form": 1}, "prompt masking"),
        ({"data": "elsewhere"}, {"first": 100}, "validation data"),
    ],
)
def test_runs_that_are_not_comparable_have_no_winner(cli, config, options, cause):
    shared_config = {"model": "some/model", "mask_prompt": False, "data": "data"}
    store_trained_run("a", make_losses(0, 1), shared_config)
    store_trained_run("b", make_losses(0.5, 2), shared_config | config, **options)
    assert json.loads(cli("compare", "--json"))["outcome"] == "not_comparable"
    shown = cli("compare")
    assert f"Not comparable: these runs have different {cause}." in shown
    assert "Winner" not in shown
    cli("html")
    assert "Winner" not in Path("report.html").read_text()


def test_model_symlink_and_unused_length_limit_keep_runs_comparable(cli):
    Path("model").mkdir()
    Path("link").symlink_to("model")
    store_trained_run("a", make_losses(0, 1), {"model": "./model", "max_seq_length": 512})
    store_trained_run(
        "b", make_losses(0.5, 2), {"model": str(Path("link").absolute()), "max_seq_length": 1024}
    )
    compared = json.loads(cli("compare", "--json"))
    assert (compared["outcome"], list(compared["differences"])) == ("win", ["max_seq_length"])


def test_lead_within_the_variance_of_seeds_is_a_tie(cli):
    for seed, luck in enumerate([-0.3, 0.3]):
        store_trained_run(
            f"a{seed}", make_losses(luck, seed), {"seed": seed, "rate": 1, "sample_rows": seed}
        )
    assert "due to chance" in collapse_whitespace(cli("compare"))
    for seed, luck in enumerate([0, 0.2]):
        store_trained_run(f"b{seed}", make_losses(luck, seed + 2), {"seed": seed, "rate": 2})
    compared = json.loads(cli("compare", "--json"))
    assert (compared["outcome"], list(map(len, compared["seed_groups"]))) == ("tie", [2, 2])
    assert json.loads(cli("compare", "a0", "b0", "--json"))["outcome"] == "win"


def test_more_examples_are_not_advised_where_the_seeds_are_too_few(cli):
    for name, change, seed, rate in [("a", 0, 0, 1), ("b", 0.1, 1, 1), ("c", 0.5, 0, 2)]:
        store_trained_run(name, BASE_LOSSES + change, {"seed": seed, "rate": rate})
    shown = collapse_whitespace(cli("compare"))
    assert "More seeds might" in shown
    assert "would settle" not in shown
    store_trained_run("d", BASE_LOSSES + 0.55, {"seed": 1, "rate": 2})
    assert "Winner: rate=1" in cli("compare")


@pytest.mark.parametrize("is_scored", [True, False])
def test_sweep_is_ranked_by_the_mean_over_seeds(cli, is_scored):
    for rate, values in {1: [0.005, 0.04, 0.042], 2: [0.018, 0.016, 0.017]}.items():
        for seed, value in enumerate(values):
            scores = {"examples": {10: example_losses([value] * 40)}} if is_scored else {}
            config = {"rate": rate, "seed": seed}
            store(f"r{rate}s{seed}", config=config, val_loss=[value], **scores)
    compared = json.loads(cli("compare", "--json"))
    assert [run["name"] for run in compared["runs"]][:4] == ["r2s1", "r2s2", "r2s0", "r1s0"]
    assert [group["mean"] for group in compared["settings"]] == pytest.approx([0.017, 0.029])
    assert compared["winner"]["name"] == "r2s1"
    assert compared["warnings"] == []
    assert "rate=1 3 0.029 from 0.005 to 0.042 r1s0" in collapse_whitespace(cli("compare"))


def test_diverged_seed_counts_against_its_config(cli):
    for seed, (status, value) in enumerate({"finished": 1, "diverged": 5}.items()):
        store(f"wild{seed}", status, {"rate": 1, "seed": seed}, val_loss=[value])
        store(f"calm{seed}", config={"rate": 0.1, "seed": seed}, val_loss=[2 + seed])
    assert json.loads(cli("compare", "--json"))["winner"]["name"] == "calm0"


@pytest.mark.parametrize(
    "incidental",
    [
        lambda index: {"random_seed": index},
        lambda index: {"train": {"seed": index}, "save_dir": f"out/{index}"},
        lambda index: {"seed": 0},
        lambda index: {},
    ],
)
def test_repeats_are_grouped_however_a_loop_records_its_seed(cli, incidental):
    for index, (rate, value) in enumerate([(1, 0.2), (1, 0.6), (2, 0.3), (2, 0.31)]):
        store(f"run{index}", config={"rate": rate, **incidental(index)}, val_loss=[value])
    settings = json.loads(cli("compare", "--json"))["settings"]
    assert [group["values"] for group in settings] == [[0.3, 0.31], [0.2, 0.6]]


def test_config_with_a_failed_seed_does_not_win(cli):
    for index, (rate, value) in enumerate([(1, 0.1), (1, np.nan), (2, 0.3), (2, 0.31)]):
        store(f"run{index}", config={"rate": rate, "seed": index}, val_loss=[value])
    assert json.loads(cli("compare", "--json"))["winner"]["name"] == "run2"
    assert "1 of 2 diverged" in collapse_whitespace(cli("compare"))


@pytest.mark.slow
@pytest.mark.parametrize(("configs", "seeds"), [(2, 1), (5, 1), (2, 3)])
def test_equal_runs_win_at_most_5_percent_of_the_time(configs, seeds):
    rng = np.random.default_rng(0)
    trials = 1000
    wins = 0
    for _ in range(trials):
        lengths = np.ceil(rng.lognormal(3.5, 0.8, 30))
        base = rng.lognormal(0.4, 0.5, 30)
        entries = []
        for config_key, seed in np.ndindex(configs, seeds):
            luck = rng.normal(0, 0.1) if seeds > 1 else 0
            totals = (base * rng.lognormal(0, 0.15, 30) + luck) * lengths
            parts = {index: ExampleScore(totals[index], lengths[index]) for index in range(30)}
            entries.append(
                RankingEntry(
                    model=(config_key, seed),
                    measurement=Measurement(NLL, parts),
                    config_key=config_key,
                    seed=seed,
                )
            )
        wins += rank_entries(entries).outcome == "win"
    assert wins <= 0.05 * trials


@pytest.mark.parametrize("seeds", [1, 4])
def test_more_validations_do_not_make_an_equal_run_win(seeds):
    rng = np.random.default_rng(0)
    wins = 0
    for _ in range(200):
        entries = []
        for validations, seed in itertools.product((60, 2), range(seeds)):
            reports = rng.random((validations, 100)) < 0.7
            best = reports[reports.mean(axis=1).argmax()]
            parts = {str(index): ExampleScore(float(right), 1) for index, right in enumerate(best)}
            entries.append(
                RankingEntry(
                    model=(validations, seed),
                    measurement=Measurement(SCORE, parts),
                    config_key=validations,
                    seed=seed,
                    picked_from=validations,
                )
            )
        wins += rank_entries(entries).outcome == "win"
    assert wins <= 10


def test_compare_allows_for_how_often_the_leader_was_validated(cli):
    leader = example_losses(BASE_LOSSES)
    store("rival", examples={10: example_losses(BASE_LOSSES + np.tile([0.2, -0.1], 30))})
    store("once", examples={10: leader})
    store("often", examples={10: leader}, val_loss=dict.fromkeys(range(11, 70), 9))
    assert json.loads(cli("compare", "once", "rival", "--json"))["outcome"] == "win"
    assert json.loads(cli("compare", "often", "rival", "--json"))["outcome"] == "tie"


def test_trainer_specific_setting_makes_runs_not_comparable(cli):
    for beta in (0.1, 0.5):
        run = store(f"sweep/{beta}", config={"beta": beta}, val_loss=[1, beta])
        edit_json(run.path / "run.json", launcher="lm-lora")
    assert json.loads(cli("compare", "sweep", "--json"))["outcome"] == "not_comparable"
