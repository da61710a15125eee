import json
import shutil
from pathlib import Path

import pytest

from mlx_report import Reporter, find_runs
from mlx_report.utils.system.secrets import Masker, is_secret_name
from tests.support.processes import lora

FAKE_HF_TOKEN = "hf_" + "a1B2" * 9


@pytest.mark.parametrize(
    "name",
    "api_key apiKey hf_token HF_TOKEN token --hf-token WANDB_API_KEY db_password "
    "client_secret AWS_SECRET_ACCESS_KEY Authorization use_auth_token wandb_key "
    "WANDB_API_KEY_OLD HF_TOKEN_RW gemini_key mysql_pass WANDB__EXTRA_HTTP_HEADERS ".split(),
)
def test_secret_names_are_recognized(name):
    assert is_secret_name(name)


@pytest.mark.parametrize(
    "name",
    "max_tokens tokenizer eos_token pad_token_id trained_tokens keys prompt_key text_key "
    "author forward_pass TOKENIZERS_PARALLELISM num_key_value_heads ".split(),
)
def test_ordinary_names_are_not_secret(name):
    assert not is_secret_name(name)


def test_settings_are_masked_by_name_and_by_form_at_any_depth():
    config = {
        "hub": {"token": "plain words", "private": True, "api_key": None},
        "notes": [f"use {FAKE_HF_TOKEN} here"],
        "data": "https://me:pw@example.com/a?access_token=abc&split=train",
        "max_tokens": 5,
        "commit": "0123456789abcdef0123456789abcdef01234567",
    }
    assert Masker(config).mask_settings(config) == config | {
        "hub": {"token": "***", "private": True, "api_key": None},
        "notes": ["use *** here"],
        "data": "https://***@example.com/a?access_token=***&split=train",
    }


@pytest.mark.parametrize(
    "text", ['{"Authorization": "Basic dXNlcjpwdw=="}', "Authorization: Basic dXNlcjpwdw=="]
)
def test_a_header_is_masked_whole(text):
    assert "dXNl" not in Masker().mask_text(text)


def test_a_command_is_masked(monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", "from-the-environment")
    words = "--token abc --api-key=def -k from-the-environment --max-tokens 5 --no-auth --train"
    masked = "--token *** --api-key=*** -k *** --max-tokens 5 --no-auth --train"
    assert Masker().mask_command(words.split()) == masked.split()


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("--proxy me:hunter2@proxy.example.com:8080", "--proxy ***@proxy.example.com:8080"),
        ("postgres://me:a/b@c@db.example.com/data", "postgres://***@db.example.com/data"),
        ("https://me:12/34@host/x", "https://***@host/x"),
        ("https://b.example.com/d?sv=2020&sig=c2ln", "https://b.example.com/d?sv=2020&sig=***"),
        (
            "https://s3.example.com/d?X-Amz-Signature=ab",
            "https://s3.example.com/d?X-Amz-Signature=***",
        ),
        ("https://hooks.example.com/services/T0/B0/x1", "https://hooks.example.com/***"),
        ("see https://example.com/api/webhooks/1/x1 now", "see https://example.com/*** now"),
        ("sk-proj-" + "a1B2" * 9, "***"),
    ],
)
def test_secrets_in_urls_and_keys_are_masked(text, masked):
    assert Masker().mask_text(text) == masked


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("a" * 10**6, id="a long word"),
        "llama-sk-instruct-4bit-2025-v2",
        "org/sk-instruct-4bit-2025-v2",
        "data/postgres-sql",
        "data/postgres",
        "postgres.yaml",
        "git@example.com:org/repo",
        "me@example.com",
        "https://example.com:8080/model@main",
        "hf://datasets/org/name@main",
        "a:b@sha256:ff",
        "https://example.com/datasets/webhooks-qa?split=train",
    ],
)
def test_names_and_paths_are_left_alone(text, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    assert Masker().mask_text(text) == text


def test_a_password_that_is_a_word_is_masked_where_it_stands_alone(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    monkeypatch.setenv("PWD", "/home/someone/project")
    masked = Masker().mask_text("tried postgres in /home/someone/project")
    assert masked == "tried *** in /home/someone/project"


def test_only_harmless_variables_have_their_values_stored(monkeypatch):
    for name in ("SWANLAB_WEBHOOK", "MLX_S3_PWD", "HF_ANYTHING"):
        monkeypatch.setenv(name, "private")
    with Reporter(config={"wandb_login": "private"}) as reporter:
        pass
    assert "private" not in (reporter.path / "run.json").read_text()
    assert find_runs()[0].environment["variables"]["WANDB_MODE"] == "offline"


def test_the_adapter_config_keeps_paths_and_masks_secrets(tiny, tiny_args):
    model = shutil.copytree(tiny / "model", "llama-sk-instruct:4bit@2025-v2")
    data = shutil.copytree(tiny / "data", "data/postgres-sql")
    Path("c.yaml").write_text(f"hf_token: {FAKE_HF_TOKEN}")
    flags = ["--model", model, "--data", data, "-c", "c.yaml", "--max-minutes", "1e-9"]
    flags += ["--sample-prompt", "private", "--run-name", "private", "--sample-max-tokens", "1"]
    output = lora(*tiny_args, *flags, DB_PASSWORD="postgres").output
    assert "***" not in output
    assert f"--model {model} --data {data}" in output
    paths = list(Path("adapters").rglob("adapter_config.json"))
    assert paths
    for path in paths:
        config = json.loads(path.read_text())
        assert config["model"] == model
        assert config["data"] == data
        assert config["hf_token"] == "***"
        assert "private" not in str(config)
        assert "data_fingerprint" not in config
