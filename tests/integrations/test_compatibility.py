"""With a changed mlx-lm, commands give one clear message. Other errors are not blamed on it."""

import functools
import importlib
import inspect
import pkgutil
import re
import shutil
from importlib import metadata
from pathlib import Path

import pytest

import mlx_report
from mlx_report import UsageError
from mlx_report.cli import main
from mlx_report.integrations import mlx_lm as integration
from mlx_report.integrations.mlx_lm import compatibility
from mlx_report.integrations.mlx_lm.compatibility import SUPPORTED_VERSION, TrainerMismatchError
from mlx_report.integrations.patching import import_trainer
from mlx_report.training.fit import probe
from tests.support.processes import Job, lora

ALL_REQUIREMENTS = (*compatibility.DATA_CHECK, *compatibility.MEMORY_CHECK, *compatibility.EXPORT)
COMMANDS = {
    "check": "check --model model --data data",
    "replay": "check --model model --data data --write out --replay 2",
    "fit": "check --model model --data data --fit",
    "eval": "eval adapters",
    "ship": "ship adapters -o out --fuse",
    "sweep": "sweep --model model --data data --adapter-path out",
    "resume": "resume adapters --iters 4",
    "lora": "lora --model model --data data --train --adapter-path out",
}


@pytest.fixture(scope="module")
def project(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("project"), dirs_exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        lora(*"--model model --data data --train --num-layers 1 --iters 2".split())
    return folder


@pytest.fixture
def _in_project(project):
    shutil.copytree(project, ".", dirs_exist_ok=True)


def change_mlx_lm(monkeypatch, path, change):
    """Remove a name such as `utils:load` from mlx-lm, or change the parameters of its function."""
    module, name = path.split(":")
    *classes, name = name.split(".")
    owner = functools.reduce(getattr, classes, importlib.import_module(f"mlx_lm.{module}"))
    if change == "removed":
        monkeypatch.delattr(owner, name)
        return
    signature = inspect.signature(getattr(owner, name))
    first, *others = signature.parameters.values()
    new = inspect.Parameter("new", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = {
        "new parameter": [first, *others, new.replace(kind=new.KEYWORD_ONLY)],
        "renamed keywords": [first, *(other.replace(name=f"{other.name}_") for other in others)],
        "reordered": [
            parameter.replace(default=None) for parameter in (*reversed(others), first, new)
        ],
    }[change]

    def changed(*args, **kwargs):
        raise TypeError("the changed function was called")

    changed.__signature__ = signature.replace(parameters=parameters)
    monkeypatch.setattr(owner, name, changed)


def assert_explains_mismatch(message):
    assert f"installed mlx-lm {metadata.version('mlx-lm')}" in message
    assert re.search(rf"pip install .*mlx-lm=={SUPPORTED_VERSION}$", message.strip())


def test_the_installed_mlx_lm_meets_every_requirement():
    compatibility.require(ALL_REQUIREMENTS)


def test_every_name_that_we_take_from_mlx_lm_is_a_requirement():
    used = set()
    for module_info in pkgutil.iter_modules(integration.__path__):
        module = importlib.import_module(f"{integration.__name__}.{module_info.name}")
        for alias, value in vars(module).items():
            if inspect.ismodule(value) and value.__name__.startswith("mlx_lm."):
                names = re.findall(rf"(?<![\w.]){alias}\.(\w+)", inspect.getsource(module))
                used.update(f"{value.__name__}:{name}" for name in names)
    required = {"mlx_lm." + re.match(r"[\w.]+:\w+", line)[0] for line in ALL_REQUIREMENTS}
    assert "mlx_lm.utils:load" in used
    assert used - required == set()


@pytest.mark.usefixtures("_in_project")
@pytest.mark.parametrize(
    ("command", "path", "change"),
    [
        ("check", "lora:build_parser", "removed"),
        ("check", "utils:load_config", "removed"),  # Its errors are ignored where it is called.
        ("check", "tuner.datasets:ChatDataset.process", "new parameter"),  # Not a bad row.
        ("replay", "models.cache:make_prompt_cache", "removed"),
        ("replay", "utils:load", "renamed keywords"),
        ("fit", "tuner.trainer:TrainingArgs", "removed"),
        ("fit", "tuner.trainer:iterate_batches", "reordered"),
        ("eval", "utils:load", "removed"),
        ("eval", "tuner.utils:load_adapters", "reordered"),
        ("eval", "models.cache:BatchKVCache.prepare", "renamed keywords"),
        ("ship", "utils:save_model", "new parameter"),
        ("ship", "tuner.utils:LoRALinear.fuse", "renamed keywords"),
        ("sweep", "tuner.trainer:train", "renamed keywords"),
        ("resume", "tuner.trainer:TrainUI", "removed"),
        ("resume", "models.cache:CacheList", "removed"),
        ("lora", "lora:run", "new parameter"),
    ],
)
def test_a_command_names_the_change_and_writes_nothing(command, path, change, monkeypatch, capsys):
    importlib.import_module("mlx_report.training.lora.fine_tune")  # It must not keep the change.
    change_mlx_lm(monkeypatch, path, change)
    assert main(COMMANDS[command].split()) == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert_explains_mismatch(message)
    assert path.replace(":", ".") in message
    assert not Path("out").exists()
    assert mlx_report.find_runs("adapters")[0].status == "finished"


@pytest.mark.usefixtures("_in_project")
@pytest.mark.parametrize("command", ["check", "eval", "ship", "sweep", "resume"])
@pytest.mark.parametrize(
    "change",
    ["sys.modules['mlx_lm.tuner.datasets'] = None", "del mlx_lm.tuner.datasets.create_dataset"],
)
def test_a_change_that_shows_at_import_gives_no_traceback(command, change):
    setup = f"""
        import sys, mlx_lm.lora
        {change}
        for name in list(sys.modules):
            if name.startswith("mlx_report"):
                del sys.modules[name]
    """
    output = Job("mlx_report.cli", COMMANDS[command].split(), setup).wait(2).output
    assert len(output.splitlines()) == 1
    assert_explains_mismatch(output)


@pytest.mark.parametrize(
    ("function", "arguments", "path"),
    [
        ("check", (), "lora:yaml_loader"),
        ("evaluate", (), "generate:generate_step"),
        ("ship", ("adapters", "out"), "utils:make_shards"),
        ("sweep", (), "tuner.trainer:rprint"),
        ("fine_tune", (), "lora:CONFIG_DEFAULTS"),
        ("register", (), "tuner.callbacks:SUPPORT_CALLBACK"),
    ],
)
def test_a_python_function_raises_usage_error(function, arguments, path, monkeypatch):
    call = getattr(mlx_report, function)
    change_mlx_lm(monkeypatch, path, "removed")
    with pytest.raises(UsageError) as raised:
        call(*arguments)
    assert_explains_mismatch(str(raised.value))


def test_patch_mlx_lm_raises_usage_error(monkeypatch):
    change_mlx_lm(monkeypatch, "tuner.trainer:train", "renamed keywords")
    with pytest.raises(TrainerMismatchError), mlx_report.patch_mlx_lm(mlx_report.Reporter()):
        pass


@pytest.mark.usefixtures("_in_project")
def test_fit_reports_a_change_that_shows_only_in_training(monkeypatch, capsys):
    def run_probe_with_a_train_that_does_nothing(*command, **options):
        setup = "import mlx_lm.lora; mlx_lm.lora.train = lambda **arguments: None"
        Job(probe.__name__, command[-2:], setup).wait()
        return start_process("true", **options)

    memory_check = importlib.import_module("mlx_report.training.fit.memory_check")
    start_process = memory_check.start_process
    monkeypatch.setattr(memory_check, "start_process", run_probe_with_a_train_that_does_nothing)
    assert main([*COMMANDS["fit"].split(), "--num-layers", "1"]) == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert message.startswith("mlx_report: the installed")
    assert_explains_mismatch(message)


@pytest.mark.usefixtures("_in_project")
def test_a_change_that_a_command_does_not_use_does_not_stop_it(monkeypatch, cli):
    change_mlx_lm(monkeypatch, "utils:save_model", "removed")
    change_mlx_lm(monkeypatch, "tuner.trainer:TrainUI", "removed")
    assert "loss" in cli("eval", "adapters", "--no-generate")


@pytest.mark.parametrize(
    "load_adapters",
    [
        lambda network, folder: None,
        lambda model, adapter_path, strict=True: None,
        lambda *args, **kwargs: None,
    ],
)
def test_a_new_signature_that_takes_our_call_is_accepted(load_adapters, monkeypatch):
    monkeypatch.setattr("mlx_lm.tuner.utils.load_adapters", load_adapters)
    compatibility.require(compatibility.EVALUATION)


@pytest.mark.usefixtures("_in_project")
@pytest.mark.parametrize(
    "scorer",
    [
        "from mlx_lm.utils import misspelled",
        "import mlx_lm.utils\ndef score(answer, expected): return mlx_lm.utils.misspelled()",
        "import mlx_lm.utils\ndef score(answer, expected): return mlx_lm.load(misspelled=1)",
    ],
)
def test_an_error_in_a_scorer_is_not_blamed_on_mlx_lm(scorer, capsys):
    Path("mine.py").write_text(scorer)
    assert main(["eval", "adapters", "--scorer", "mine.py:score", "--max-tokens", "2"]) == 2
    message = capsys.readouterr().err
    assert "mine.py" in message
    assert "misspelled" in message
    assert "pip install" not in message


def test_another_missing_package_is_not_blamed_on_mlx_lm():
    with pytest.raises(UsageError) as raised:
        import_trainer("missing_trainer.train", "missing-trainer")
    assert not isinstance(raised.value, TrainerMismatchError)


@pytest.mark.parametrize(("installed", "is_forced"), [("0.40.0", False), (SUPPORTED_VERSION, True)])
def test_pip_is_forced_only_if_it_would_keep_the_installed_build(installed, is_forced, monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: installed)
    error = TrainerMismatchError("it has no train")
    assert installed in error.problem
    assert ("--force-reinstall" in error.remedy) == is_forced
