import pytest

from mlx_report.system.secrets import Masker, is_secret_name

HF = "hf_" + "a1B2" * 9


@pytest.mark.parametrize(
    "name",
    "api_key apiKey hf_token HF_TOKEN token --hf-token WANDB_API_KEY db_password "
    "client_secret AWS_SECRET_ACCESS_KEY Authorization use_auth_token wandb_key "
    "WANDB_API_KEY_OLD HF_TOKEN_RW gemini_key db_pass WANDB__EXTRA_HTTP_HEADERS ".split(),
)
def test_secret_names(name):
    assert is_secret_name(name)


@pytest.mark.parametrize(
    "name",
    "max_tokens tokenizer eos_token pad_token_id trained_tokens keys prompt_key text_key "
    "author TOKENIZERS_PARALLELISM num_key_value_heads ".split(),
)
def test_ordinary_names(name):
    assert not is_secret_name(name)


def test_settings_are_masked_by_name_and_by_form_at_any_depth():
    config = {
        "hub": {"token": "plain words", "private": True, "api_key": None},
        "notes": [f"use {HF} here"],
        "data": "https://me:pw@example.com/a?access_token=abc&split=train",
        "max_tokens": 5,
        "commit": "0123456789abcdef0123456789abcdef01234567",
    }
    assert Masker(config).settings(config) == config | {
        "hub": {"token": "***", "private": True, "api_key": None},
        "notes": ["use *** here"],
        "data": "https://***@example.com/a?access_token=***&split=train",
    }


@pytest.mark.parametrize(
    "text", ['{"Authorization": "Basic dXNlcjpwdw=="}', "Authorization: Basic dXNlcjpwdw=="]
)
def test_a_header_is_masked_whole(text):
    assert "dXNl" not in Masker().text(text)


def test_a_command_is_masked(monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", "from-the-environment")
    words = "--token abc --api-key=def -k from-the-environment --max-tokens 5 --no-auth --train"
    masked = "--token *** --api-key=*** -k *** --max-tokens 5 --no-auth --train"
    assert Masker().command(words.split()) == masked.split()
