"""Fingerprint a base model by everything that affects its results, and find its Hub name."""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

from mlx_report.runs.base_model import BaseFingerprint
from mlx_report.runs.layout import MODEL_CONFIG_FILE
from mlx_report.runs.migrations import compute_version_0_2_fingerprint
from mlx_report.utils.config import hash_json
from mlx_report.utils.files import compute_checksum
from mlx_report.utils.weights import hash_weights

_TOKENIZER_CONFIG = "tokenizer_config.json"
_VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "tiktoken.model",
)
# People often fix these after training, and none of them affects a loss.
_GENERATION_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id", "use_cache")
_TOKENIZER_KEYS = ("bos_token", "eos_token", "add_bos_token", "add_eos_token", "add_prefix_space")


def identify_base(name: str, network: Any = None) -> BaseFingerprint:
    """Compute the fingerprint of a base model that has already been loaded.

    Args:
        name: The model's folder, or its name on the Hub.
        network: The model before any adapter was added. Without it, the weights are not hashed.
    """
    fields: dict[str, str | None] = {"hub_name": find_hub_name(name)}
    if network is not None:
        fields["weights"] = hash_weights(network)
        fields["sums"] = compute_version_0_2_fingerprint(network)
    with contextlib.suppress(OSError, ValueError):
        fields |= _hash_model_files(_find_model_folder(name))
    return BaseFingerprint(**fields)


def is_valid_hub_name(name: str) -> bool:
    """Return whether `name` has the form of a Hugging Face name, such as owner/name."""
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name))


def find_hub_name(name: str) -> str | None:
    """Return the Hub name of a model, or None for a local folder outside the Hub's cache.

    The model must have been loaded already: a name that is not on disk is assumed to be on the Hub.
    """
    match = re.search(r"/models--([\w.-]+?)--([\w.-]+)/snapshots/", os.path.realpath(name))
    if match:
        return f"{match[1]}/{match[2]}"
    if is_valid_hub_name(name) and not Path(name).exists():
        return name
    return None


def _find_model_folder(name: str) -> Path:
    """Return the model's folder on disk or in the Hub's cache, or raise OSError or ValueError."""
    from huggingface_hub import hf_hub_download

    if Path(name).is_dir():
        return Path(name)
    return Path(hf_hub_download(name, MODEL_CONFIG_FILE, local_files_only=True)).parent


def _hash_model_files(folder: Path) -> dict[str, str]:
    """Return hashes of the model's config, chat template and tokenizer."""
    config = json.loads((folder / MODEL_CONFIG_FILE).read_bytes())
    tokenizer_config = {}
    if (folder / _TOKENIZER_CONFIG).exists():
        tokenizer_config = json.loads((folder / _TOKENIZER_CONFIG).read_bytes())
    templates = [path.read_text("utf-8") for path in sorted(folder.glob("chat_template.j*"))]
    vocabulary_paths = [folder / name for name in _VOCABULARY_FILES]
    vocabulary_checksums = [compute_checksum(path) for path in vocabulary_paths if path.exists()]
    tokenizer_settings = [tokenizer_config.get(key) for key in _TOKENIZER_KEYS]
    return {
        "config": hash_json(_drop_irrelevant_keys(config)),
        "template": hash_json(templates or [tokenizer_config.get("chat_template")]),
        "tokenizer": hash_json([vocabulary_checksums, tokenizer_settings]),
    }


def _drop_irrelevant_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config without generation settings, and the versions and paths of converters."""
    relevant = {}
    for key, value in config.items():
        if key.startswith("_") or key.endswith(("_version", "_path")) or key in _GENERATION_KEYS:
            continue
        relevant[key] = _drop_irrelevant_keys(value) if isinstance(value, dict) else value
    return relevant
