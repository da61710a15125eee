"""The base model's licence, which goes with what is made from it."""

import contextlib
import functools
import re
import shutil
from pathlib import Path

import yaml

from mlx_report.runs.layout import MODEL_CARD_FILE

_FILES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "USE_POLICY.md")
_FIELDS = {
    "license": r"[\w.+-]+",
    "license_name": r"[\w.+-]+",
    "license_link": r"https://\S+|LICENSE\S*",
}


def licence_of(base: str) -> dict[str, str]:
    """The fields of its card that state it."""
    with contextlib.suppress(AttributeError, IndexError, OSError, ValueError, yaml.YAMLError):
        card = _files_of(base) / MODEL_CARD_FILE
        fields = yaml.safe_load(card.read_text("utf-8-sig").split("---")[1])
        stated = ((name, str(fields.get(name) or "")) for name in _FIELDS)
        return {name: value for name, value in stated if re.fullmatch(_FIELDS[name], value)}
    return {}


def copy_licence(base: str, folder: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        origin = _files_of(base)
        for name in (name for name in _FILES if (origin / name).is_file()):
            shutil.copyfile(origin / name, folder / name)


@functools.cache
def _files_of(base: str) -> Path:
    """mlx-lm does not fetch these with a model. Raises FileNotFoundError."""
    from huggingface_hub import snapshot_download

    if Path(base).is_dir():
        return Path(base)
    try:
        return Path(snapshot_download(base, allow_patterns=[MODEL_CARD_FILE, *_FILES]))
    except Exception as error:  # The Hub's client has errors of many kinds.
        raise FileNotFoundError(base) from error
