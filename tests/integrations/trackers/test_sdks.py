"""The real SDKs, offline, with what they wrote read back."""

import json
import math
import random
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_report import Histogram, Image, Reporter, Text, Video, find_runs
from mlx_report.cli import main
from tests.support import readback
from tests.support.processes import forked, lora, python, run
from tests.support.runs import store

TRACKERS = "tensorboard,wandb,swanlab"


def test_a_repeated_or_lower_step_loses_nothing():
    with Reporter(TRACKERS) as reporter:
        for step, values in [(5, {"a": 1}), (5, {"b": 2}), (3, {"a": 3}), (5, {"a": 4})]:
            reporter.log(values, step)
    expected = {"a": [(5, 1), (3, 3), (5, 4)], "b": [(5, 2)]}
    assert readback.wandb(".") == readback.tensorboard(".") == expected
    assert readback.swanlab(".") == {"a": [(5, 1), (3, 3)], "b": [(5, 2)], "a (repeat 1)": [(5, 4)]}
    axes = {metric.name: metric.step_metric for metric in readback.wandb_records(".", "metric")}
    assert axes["a"] == axes["b"] == "iteration"


def test_swanlab_shows_a_correction_in_the_keys_own_series():
    store(a={5: 1}).path.joinpath("journal-0.jsonl").open("a").write(
        '{"step": 5, "time": 1, "values": {"a": 2}}\n'
    )
    assert main(["sync", "--report-to", "swanlab"]) == 0
    assert readback.swanlab(".") == {"a": [(5, 2)], "a (repeat 1)": [(5, 1)]}


def test_non_finite_numbers_arrive():
    with Reporter(TRACKERS) as reporter:
        reporter.log({"nan": math.nan, "inf": -math.inf}, 1)
    for points in (readback.wandb("."), readback.swanlab("."), readback.tensorboard(".")):
        assert math.isnan(points["nan"][0][1])
        assert points["inf"] == [(1, -math.inf)]


def test_media_reach_tensorboard_wandb_and_swanlab():
    frames = np.random.default_rng(0).random((3, 8, 6, 3))
    video = Video(frames)
    with Reporter(TRACKERS) as reporter:
        media = {
            "i": Image(frames[0]),
            "v": video,
            "h": Histogram([1, 2, 2], 2),
            "t": Text("hello"),
        }
        reporter.log(media, 7)
        reporter.log({"markup": "<b>*x*</b>"}, 7)

    events = readback.tensorboard_events(".")
    assert (events.Images("i")[0].step, events.Images("i")[0].width) == (7, 6)
    assert events.Images("v")[0].encoded_image_string == video.data
    assert events.Histograms("h")[0].histogram_value.bucket == [1, 2]
    assert events.Tensors("t")[0].tensor_proto.string_val == [b"hello"]
    assert events.Tensors("markup")[0].tensor_proto.string_val == [b"    <b>*x*</b>"]

    points = readback.wandb(".")
    assert points["t._type"] == [(7, "html-file")]
    assert points["h.values"] == [(7, [1, 2])]
    assert any("&lt;b&gt;*x*" in path.read_text() for path in Path("wandb").rglob("*.html"))
    assert points["i._type"] == [(7, "image-file")]
    assert points["v._type"] == [(7, "video-file")]
    assert next(Path("wandb").rglob("*.gif")).read_bytes() == video.data

    sent = {(record.key, record.step) for record in readback.swanlab_records(".", "media")}
    assert sent == {("i", 7), ("v", 7), ("t", 7), ("markup", 7)}
    assert [record.key for record in readback.swanlab_records(".", "histogram")] == ["h"]


ODD_KEYS = [
    "a b",
    "a:b",
    "a",
    "/a",
    "a/",
    ".a",
    "../../x",
    "l\nm",
    "l_m",
    "",
    "🙂",
    "<i>",
    "猫",
    "a*",
]
ODD_KEYS += ["_step", "_timestamp", "iteration", "k" * 600, "k" * 601, "__swanlab__.x"]


def test_odd_keys_stay_apart_and_inside_the_folder(tmp_path):
    with Reporter(TRACKERS, log_dir="a/b/c/d/e/f", name="../x\n") as reporter:
        reporter.log({key: number for number, key in enumerate(ODD_KEYS)}, 1)
        reporter.log({key: Image(np.ones((2, 2))) for key in [*ODD_KEYS, "../" * 9 + "x"]}, 2)
    expected = [[(1, number)] for number in range(len(ODD_KEYS))]
    for points in (readback.swanlab("."), readback.tensorboard("."), readback.wandb(".")):
        assert sorted(series for series in points.values() if series[0][0] == 1) == expected
    assert len(readback.swanlab_records(".", "media")) == len(ODD_KEYS) + 1
    assert len([key for key in readback.wandb(".") if key.endswith("._type")]) == len(ODD_KEYS) + 1
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert all(path.is_relative_to(tmp_path / "a/b/c/d/e/f") for path in files)


@pytest.mark.parametrize("project", [None, "my project", "微调", "a/b"])
def test_project_and_run_names_may_have_spaces_slashes_and_unicode(project, caplog):
    with Reporter(TRACKERS, project_name=project, log_dir="my adapters/") as reporter:
        reporter.log({"loss": 1.0}, 1)
    readback.assert_trackers_match(find_runs()[0], ".")
    assert readback.wandb_records(".", "run")[0].display_name == "my adapters"
    assert readback.swanlab_records(".", "start")[0].name == "my adapters"
    assert "mlx-report" not in caplog.text


def test_the_sdks_leave_the_global_random_state_alone():
    before = random.getstate(), np.random.get_state()[1].tolist()
    with Reporter(TRACKERS) as reporter:
        reporter.log({"loss": 1.0, "image": Image(np.ones((2, 2)))})
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_a_subclass_that_logs_with_steps_of_its_own_loses_nothing():
    forked("""
        import wandb
        from mlx_report import WandBCallback
        class Mine(WandBCallback):
            def on_train_loss_report(self, info):
                wandb.log({"before": 1}, step=info["iteration"])
                super().on_train_loss_report(info)
                self.on_val_loss_report({"iteration": info["iteration"], "val_loss": 3})
                self.flush()
                wandb.log({"after": 2}, step=info["iteration"])
        callback = Mine("p", ".", {})
        for step in range(1, 13):
            callback.on_train_loss_report({"iteration": step, "train_loss": 4})
    """)
    values = {"before": 1, "after": 2, "val_loss": 3, "train_loss": 4}
    expected = {key: [(step, value) for step in range(1, 13)] for key, value in values.items()}
    assert readback.wandb(".") == expected


def test_dashboards_get_machine_samples_hparams_and_a_resumable_run(cli):
    from tensorboard.plugins.hparams import metadata

    run = store(config={"lr": 0.5, "lora": {"keys": ["q"]}}, samples={1: {"swap": 2}}, loss=[1])
    cli("sync", "--report-to", "wandb,tensorboard")
    assert [row.get("machine/swap") for row in readback.wandb_rows(".")] == [None, 2]
    (content,) = readback.tensorboard_events(".").PluginTagToContent("hparams").values()
    session = metadata.parse_session_start_info_plugin_data(content)
    assert session.hparams["lr"].number_value == 0.5
    assert run.name in session.group_name
    assert readback.wandb_records(".", "run")[0].resume  # so that it uploads after earlier ones


def test_an_old_sdk_is_refused_before_training(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda package: "0.9.12")
    with pytest.raises(ImportError, match=r"wandb 0\.32 or newer.*pip install --upgrade wandb"):
        Reporter("wandb")


def test_a_run_that_the_user_opened_is_used_and_left_open():
    forked("""
        import swanlab, wandb
        from mlx_report import Reporter
        theirs = wandb.init(config={"lr": 1}), swanlab.init(project="p")
        with Reporter("wandb,swanlab", config={"lr": 2, "rank": 8}) as reporter:
            reporter.log({"loss": 1.0}, 1)
        assert dict(wandb.run.config) == {"lr": 1, "rank": 8}
        assert swanlab.config["rank"] == 8
        wandb.log({"mine": 2, "iteration": 2})
        swanlab.log({"mine": 2}, step=2)
    """)
    assert readback.wandb(".") == readback.swanlab(".") == {"loss": [(1, 1)], "mine": [(2, 2)]}
    assert len(readback.wandb_records(".", "exit")) == 1


@pytest.mark.parametrize("opening", ["contextlib.nullcontext()", "wandb.init()"])
def test_the_sdks_own_finish_waits_for_the_last_reports(opening):
    output = forked(f"""
        import contextlib, swanlab, wandb
        from mlx_report import get_reporting_callbacks
        with {opening}:
            callback = get_reporting_callbacks("wandb,swanlab")
            callback.on_train_loss_report({{"iteration": 1, "train_loss": 2.0}})
        wandb.finish()
        swanlab.finish()
    """)
    assert readback.wandb(".") == readback.swanlab(".") == {"train_loss": [(1, 2)]}
    assert "mlx-report" not in output


def test_the_sdks_global_runs_and_environment_variables_still_work():
    forked(
        """
        import swanlab, wandb
        from mlx_report import Reporter
        with Reporter("wandb,swanlab", log_dir="adapters"):
            assert (wandb.run.project, wandb.run.name, wandb.run.id) == ("wp", "wn", "wid")
            assert swanlab.get_run().name == "sn"
            wandb.log({"mine": 2, "iteration": 2})
            swanlab.log({"mine": 2}, step=2)
        """,
        WANDB_PROJECT="wp",
        WANDB_NAME="wn",
        WANDB_RUN_ID="wid",
        WANDB_DIR="w",
        SWANLAB_PROJ_NAME="sp",
        SWANLAB_EXP_NAME="sn",
        SWANLAB_LOG_DIR="s",
    )
    assert readback.wandb("w") == readback.swanlab("s") == {"mine": [(2, 2)]}
    assert readback.swanlab_records("s", "start")[0].project == "sp"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "exit_code", "state"),
    [("pass", 0, "FINISHED"), ("1 / 0", 1, "CRASHED"), ("raise KeyboardInterrupt", 255, "ABORTED")],
)
def test_at_exit_the_sdks_get_the_last_report_and_the_true_outcome(ending, exit_code, state):
    code = f"from mlx_report import Reporter\nReporter({TRACKERS!r}).log({{'a': 1}}, 1)\n{ending}"
    python(code, check=False)
    readback.assert_trackers_match(find_runs()[0], ".")
    assert [record.exit_code for record in readback.wandb_records(".", "exit")] == [exit_code]
    assert state in str(readback.swanlab_records(".", "finish")[0])


@pytest.mark.external
def test_no_secret_is_stored_or_handed_to_an_sdk(tmp_path):
    run("git", "init", "-q")
    run("git", "remote", "add", "origin", "https://SECRETremote@example.com/r.git")
    python(
        f"""
        import os
        from mlx_report import Reporter
        config = {{"api_key": sys.argv[2], "max_tokens": 77}}
        with Reporter({TRACKERS!r}, log_dir="out", config=config):
            print(sys.argv)
            raise ValueError(os.environ["HF_TOKEN"])
        """,
        *("--api-key", "SECRETargument"),
        HF_TOKEN="SECRETvariable",
        check=False,
    )
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert [path.name for path in files if b"SECRET" in path.read_bytes()] == []
    config = readback.wandb_records(".", "run")[0].config.update
    assert {item.key: json.loads(item.value_json) for item in config}["max_tokens"] == 77


def test_sync_replays_a_run_with_its_times_and_only_once(capsys):
    stored = store(train_loss=[3, 2, 1], val_loss={0: 4, 30: 2})
    for _ in range(2):
        assert main(["sync", "adapters", "--report-to", TRACKERS]) == 0
    assert capsys.readouterr().out.count("already has this run") == 3
    readback.assert_trackers_match(stored, "adapters")
    times = [record.time for record in stored.records()]
    assert [row["_timestamp"] for row in readback.wandb_rows(".")] == times
    events = readback.tensorboard_events(".").Scalars("train_loss")
    assert [event.wall_time for event in events] == times[1:]


def test_sync_leaves_a_live_tracker_alone_and_catches_up_on_others(capsys):
    with Reporter("tensorboard") as reporter:
        for step in (1, 2):
            reporter.log({"loss": step}, step)
            assert main(["sync", "--report-to", "tensorboard,wandb"]) == 0
    assert capsys.readouterr().out.count("tensorboard is already receiving this run live") == 2
    assert sorted(readback.wandb(".")["loss"]) == [(1, 1), (2, 2)]
    assert readback.tensorboard(".")["loss"] == [(1, 1), (2, 2)]


def test_swanlab_keeps_any_number_of_values_at_one_step():
    with Reporter("swanlab") as reporter:
        for value in range(150):
            reporter.log({"loss": value}, value // 50)
    assert main(["sync", "--report-to", "swanlab"]) == 0
    values = [value for points in readback.swanlab(".").values() for _, value in points]
    assert sorted(values) == list(range(150))


def test_wandb_keeps_system_and_machine_keys_apart():
    values = {"system/load": 1, "machine/load": 2, "machine/active_memory": 3}
    with Reporter("wandb") as reporter:
        reporter.log(values, 1)
    points = readback.wandb(".")
    assert sorted(points.values()) == [[(1, 1)], [(1, 2)], [(1, 3)]]
    assert "machine/active_memory" not in points  # That is the name of a sample.


def make_sweep_trial(**settings):
    """Return the variables that W&B's agent sets for a trial."""
    parameters = {name: {"value": value} for name, value in settings.items()}
    Path("trial.yaml").write_text(json.dumps(parameters))
    return {"WANDB_SWEEP_ID": "s", "WANDB_RUN_ID": "r", "WANDB_SWEEP_PARAM_PATH": "trial.yaml"}


def test_the_settings_of_a_sweeps_trial_are_the_runs_config():
    code = """
        from mlx_report import Reporter
        Reporter("wandb", config={"lr": 0.1, "seed": 3}).log({"loss": 1.0}, 1)
    """
    forked(code, **make_sweep_trial(lr=0.5, depth=2))
    assert find_runs()[0].config == {"lr": 0.5, "seed": 3, "depth": 2}


def test_a_trial_is_continued_in_its_sweeps_project():
    code = """
        from mlx_report import Reporter
        Reporter("wandb", project_name="ignored").log({"loss": 1.0}, 1)
    """
    python(code, WANDB_PROJECT="sweeps", **make_sweep_trial(lr=0.5))
    forked("""
        from mlx_report import find_runs
        from mlx_report.cli import main
        main(["label", str(find_runs()[0].path), "--tag", "kept"])
    """)
    runs = readback.wandb_records(".", "run")
    assert {(run.project, run.run_id) for run in runs} == {("sweeps", "r")}
    assert ["kept"] in [run.tags for run in runs]


def assert_trained_with(run, *, rate, rank):
    assert run.series("learning_rate")[1].tolist() == pytest.approx([rate])
    assert run.config["learning_rate"] == rate
    weights = mx.load(str(run.adapter_folder / "adapters.safetensors"))
    assert {array.shape[1] for name, array in weights.items() if "lora_a" in name} == {rank}


@pytest.mark.slow
@pytest.mark.parametrize("passed_as", ["arguments", "environment", "both"])
def test_a_launcher_trains_with_the_settings_of_a_sweeps_trial(passed_as, tiny_args):
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

    trial = {"learning_rate": 0.02, "mask_prompt": False, "lora_parameters.rank": 2, "iters": 1}
    command = {"args": {name: {"value": value} for name, value in trial.items()}}
    arguments = [] if passed_as == "environment" else create_sweep_command_args(command)["args"]
    variables = {} if passed_as == "arguments" else make_sweep_trial(**trial)
    Path("base.yaml").write_text(
        "mask_prompt: true\nlora_parameters: {rank: 4, scale: 3, dropout: 0}"
    )
    lora(*tiny_args, "--config", "base.yaml", "--report-to", "wandb", *arguments, **variables)
    (run,) = find_runs()
    assert_trained_with(run, rate=0.02, rank=2)
    assert run.config["mask_prompt"] is False
    assert run.config["lora_parameters"]["scale"] == 3


def test_fine_tune_trains_each_trial_of_a_function_agent(tiny):
    output = forked(f"""
        import threading, types, wandb
        from wandb.agents import pyagent
        from mlx_report import fine_tune

        def train():
            fine_tune(model="{tiny}/model", data="{tiny}/data", iters=1, num_layers=1,
                      learning_rate=0.5, report_to="wandb", project_name="other",
                      adapter_path=wandb.env.get_run())

        wandb.Api = lambda: None  # The agent would log in.
        agent = pyagent.Agent("sweep", function=train)
        agent._register = lambda: None
        agent._setup()
        for name, rate, rank in [("a", 0.01, 2), ("b", 0.02, 4)]:
            trial = dict(learning_rate=rate, lora_parameters=dict(rank=rank), lr=1)
            config = {{key: dict(value=value) for key, value in trial.items()}}
            agent._run_done[name] = threading.Event()
            agent._run_job(types.SimpleNamespace(run_id=name, config=config))
    """)
    first, second = find_runs()
    assert_trained_with(first, rate=0.01, rank=2)
    assert_trained_with(second, rate=0.02, rank=4)
    assert "'lr' is not a setting" in output
    runs = {(record.run_id, record.sweep_id) for record in readback.wandb_records(".", "run")}
    assert runs == {("a", "sweep"), ("b", "sweep")}


def test_a_trials_argument_that_is_no_setting_is_refused(tiny_args):
    job = lora(*tiny_args, "--lr=0.5", code=2, **make_sweep_trial(lr=0.5))
    assert "--learning-rate" in job.output


def test_an_sdks_own_objects_reach_it_whole_and_the_others_as_copies():
    python("""
        import numpy as np, swanlab, wandb
        from mlx_report import Reporter, Table
        pixels = np.full((8, 6, 3), 200, "uint8")
        masks = {"truth": {"mask_data": np.ones((8, 6), "uint8")}}
        with Reporter("tensorboard,wandb,swanlab") as reporter:
            table = wandb.Table(["image", "label"], [[wandb.Image(pixels), "cat"]])
            points = wandb.Table(["x", "y"], [[1, 2]])
            reporter.log({
                "masked": wandb.Image(pixels, caption="a cat", masks=masks),
                "several": [wandb.Image(pixels), wandb.Image(pixels)],
                "table": table,
                "bins": wandb.Histogram([1, 2, 2], num_bins=2),
                "html": wandb.Html("<b>x</b>"),
                "chart": wandb.plot.line(points, "x", "y"),
                "swan": swanlab.Image(pixels, caption="a swan"),
                "bars": swanlab.echarts.Bar().add_xaxis(["a"]).add_yaxis("n", [1]),
                "grid": swanlab.echarts.Table().add(["a"], [[1]]),
                "ours": Table([[wandb.Image(pixels)]]),
                "loss": 1.0,
            }, 3)
    """)
    points = readback.wandb(".")
    assert points["masked.masks.truth._type"] == [(3, "mask")]
    assert points["several.count"] == [(3, 2)]
    assert points["table.nrows"] == points["chart_table.nrows"] == [(3, 1)]
    assert "<b>x</b>" in Path(next(Path("wandb").rglob(points["html.path"][0][1]))).read_text()
    assert points["swan.caption"] == [(3, "a swan")]
    files = {
        media.key: media.value.items[0].filename for media in readback.swanlab_records(".", "media")
    }
    suffixes = [Path(files[key]).suffix for key in ("swan", "masked", "bars", "grid")]
    assert suffixes == [".png", ".png", ".json", ".json"]
    assert readback.tensorboard_events(".").Images("masked")[0].width == 6
    (run,) = find_runs()
    stored = {key: next(run.media(key))[1] for key in run.media_keys()}
    assert stored["masked"].open().getpixel((0, 0)) == (200, 200, 200)
    assert stored["table"].rows[0][0].size == stored["ours"].rows[0][0].size == (6, 8)
    assert stored["bins"].counts == [1, 2]


def test_an_object_that_cannot_reach_its_tracker_is_named_in_a_warning(caplog):
    import wandb

    with Reporter() as reporter:
        reporter.log({"page": wandb.Html("<b>x</b>"), "loss": 1.0}, 1)
    assert "'page'" in caplog.text
    assert find_runs()[0].series("loss")[1].tolist() == [1.0]
