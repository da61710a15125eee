"""Telling base models apart, by all that decides what one makes of a row."""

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
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "tiktoken.model")
# People mend these after a training, and none of them reaches a loss.
_OF_GENERATING = ("bos_token_id", "eos_token_id", "pad_token_id", "use_cache")
_OF_TOKENIZING = ("bos_token", "eos_token", "add_bos_token", "add_eos_token", "add_prefix_space")


def identify_base(name: str, network: Any = None) -> BaseFingerprint:
    """Of a model that has been loaded. `network` is as it was before any adapter."""
    parts: dict[str, str | None] = {"hub_name": find_hub_name(name)}
    if network is not None:
        parts |= {
            "weights": hash_weights(network),
            "sums": compute_version_0_2_fingerprint(network),
        }
    with contextlib.suppress(OSError, ValueError):
        parts |= _checksums_of_files(_folder_of(name))
    return BaseFingerprint(**parts)


def is_valid_hub_name(name: str) -> bool:
    """What is not on disk is taken for a Hugging Face name, which has the form owner/name."""
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name))


def find_hub_name(name: str) -> str | None:
    """Of a model that has been loaded, so that a name that is no folder was found there."""
    cached = re.search(r"/models--([\w.-]+?)--([\w.-]+)/snapshots/", os.path.realpath(name))
    if cached:
        return f"{cached[1]}/{cached[2]}"
    return name if is_valid_hub_name(name) and not Path(name).exists() else None


def _folder_of(name: str) -> Path:
    """Raises OSError or ValueError if it is neither on disk nor in the Hub's cache."""
    from huggingface_hub import hf_hub_download

    if Path(name).is_dir():
        return Path(name)
    return Path(hf_hub_download(name, MODEL_CONFIG_FILE, local_files_only=True)).parent


def _checksums_of_files(folder: Path) -> dict[str, str]:
    config = json.loads((folder / MODEL_CONFIG_FILE).read_bytes())
    settings = {}
    if (folder / _TOKENIZER_CONFIG).exists():
        settings = json.loads((folder / _TOKENIZER_CONFIG).read_bytes())
    templates = [path.read_text("utf-8") for path in sorted(folder.glob("chat_template.j*"))]
    vocabularies = [
        compute_checksum(folder / name) for name in _VOCABULARIES if (folder / name).exists()
    ]
    return {
        "config": hash_json(_without_notes(config)),
        "template": hash_json(templates or [settings.get("chat_template")]),
        "tokenizer": hash_json([vocabularies, [settings.get(key) for key in _OF_TOKENIZING]]),
    }


def _without_notes(config: dict[str, Any]) -> dict[str, Any]:
    """Converters note their version, and where they found the model."""
    return {
        key: _without_notes(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (key.startswith("_") or key.endswith(("_version", "_path")) or key in _OF_GENERATING)
    }
