"""Reading a fine-tune's settings from flags and YAML, and rejecting bad ones early."""

from pathlib import Path

import pytest

from mlx_report import UsageError
from mlx_report.cli import main

PLAIN_YAML = "learning_rate: 1e-4\nrun_name: café\niters: 7\nmask_prompt: true\nsample_prompt: hi\n"


@pytest.fixture
def parse(tiny):
    from mlx_report.integrations.mlx_lm.settings import config_from_flags

    paths = ["--model", str(tiny / "model"), "--data", str(tiny / "data"), "--train"]
    return lambda *flags: config_from_flags([*paths, *flags])


@pytest.mark.parametrize(
    "content",
    [
        PLAIN_YAML.encode(),
        PLAIN_YAML.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN_YAML.encode("utf-16"),
        PLAIN_YAML.replace("7", '"7"').replace("true", "'True'").encode(),
    ],
    ids=["clean", "BOM and CRLF", "UTF-16", "quoted"],
)
def test_yaml_is_read_in_any_common_encoding_and_with_quoted_values(content, parse):
    Path("c.yaml").write_bytes(content)
    settings = parse("-c", "c.yaml")
    names = [line.partition(":")[0] for line in PLAIN_YAML.splitlines()]
    assert tuple(settings.values[name] for name in names) == (1e-4, "café", 7, True, ["hi"])


def test_yaml_that_is_not_unicode_is_refused_by_line(parse):
    Path("c.yaml").write_bytes(PLAIN_YAML.encode("cp1252"))
    with pytest.raises(UsageError, match=r"c\.yaml, line 2: "):
        parse("-c", "c.yaml")


def test_quoted_numbers_in_a_section_become_numbers(parse):
    Path("c.yaml").write_text("lora_parameters: {rank: '8', scale: '2e1', dropout: '0.5'}")
    assert parse("-c", "c.yaml").values["lora_parameters"] == {
        "rank": 8,
        "scale": 20.0,
        "dropout": 0.5,
    }


def test_a_tilde_in_the_adapter_path_is_expanded(parse):
    Path("c.yaml").write_text("adapter_path: ~/adapters")
    assert parse("-c", "c.yaml").adapter_path == str(Path.home() / "adapters")


def test_flags_override_yaml_and_a_misspelled_key_gets_a_suggestion(parse):
    Path("c.yaml").write_text("iters: 7\nlearning-rate: 1\n")
    settings = parse("-c", "c.yaml", "--iters", "9")
    assert settings.iters == 9
    assert "did you mean 'learning_rate'" in settings.problems[0].message


@pytest.mark.parametrize(
    ("flags", "yaml", "cause"),
    [
        ("--report-to wanbd", "", "choose from mlflow, swanlab, tensorboard"),
        ("--itters 3", "", "unrecognized arguments"),
        ("--batch-size 0", "", "--batch-size must be greater than 0"),
        ("--max-minutes nan", "", "--max-minutes must be greater than 0"),
        ("--data ./nowhere", "", "--data ./nowhere does not exist"),
        ("--test --batch-size 16", "", "the test set has 8 examples"),
        ("--data .", "", "train.jsonl"),
        ("--resume-adapter-file x", "", "is not a file"),
        ("--adapter-path c.yaml/under", "", "cannot write to"),
        ("-c missing.yaml", "", "cannot read missing.yaml"),
        ("", "a: [", "not valid YAML"),
        ("", "- a", "key: value"),
        ("--rank 0", "", "--rank must be greater than 0"),
        ("", "seed: many", "seed cannot be 'many'"),
        ("", "optimizer: lion", "choose from adam"),
        ("", "lora_parameters: {rank: 4, alpha: 8}", "lacks scale and dropout"),
        ("", "lr_schedule: {name: wavy, arguments: [1]}", "no schedule named 'wavy'"),
    ],
)
def test_bad_arguments_fail_in_one_line_before_the_model_loads(
    flags, yaml, cause, tiny_args, capsys
):
    Path("c.yaml").write_text(yaml)
    assert main(["lora", *tiny_args, "-c", "c.yaml", *flags.split()]) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert err.count("\n") == 1
    assert cause in err
    assert not Path("adapters").exists()


@pytest.mark.parametrize("name", ["batch_size", "iters", "learning_rate", "max_seq_length"])
def test_help_gives_the_default_that_training_uses(name, parse):
    from mlx_report.integrations.mlx_lm.settings import build_parser

    help_by_name = {action.dest: action.help for action in build_parser()._actions}
    assert f"(default: {getattr(parse(), name)})" in help_by_name[name]
