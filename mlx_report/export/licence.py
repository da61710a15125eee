"""Read and copy the base model's licence, which also applies to a model exported from it."""

import contextlib
import functools
import re
import shutil
from pathlib import Path

import yaml

from mlx_report.runs.layout import MODEL_CARD_FILE

_LICENCE_FILES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "USE_POLICY.md")

# The licence fields in a model card's front matter, and the values that are accepted for each.
_FIELD_PATTERNS = {
    "license": r"[\w.+-]+",
    "license_name": r"[\w.+-]+",
    "license_link": r"https://\S+|LICENSE\S*",
}


def read_licence(base_model: str) -> dict[str, str]:
    """Return the valid licence fields of the base model's card, or {} if it cannot be read."""
    try:
        card = _fetch_licence_folder(base_model) / MODEL_CARD_FILE
        front_matter = yaml.safe_load(card.read_text("utf-8-sig").split("---")[1])
        fields = {name: str(front_matter.get(name) or "") for name in _FIELD_PATTERNS}
    except (AttributeError, IndexError, OSError, ValueError, yaml.YAMLError):
        return {}
    return {
        name: value for name, value in fields.items() if re.fullmatch(_FIELD_PATTERNS[name], value)
    }


def copy_licence_files(base_model: str, folder: Path) -> None:
    """Copy the base model's licence files into a folder, if it has any."""
    with contextlib.suppress(FileNotFoundError):
        source = _fetch_licence_folder(base_model)
        for name in _LICENCE_FILES:
            if (source / name).is_file():
                shutil.copyfile(source / name, folder / name)


@functools.cache
def _fetch_licence_folder(base_model: str) -> Path:
    """Return a folder with the model's card and licence files, which mlx-lm does not download.

    Raises:
        FileNotFoundError: The model is not local, and its files cannot be downloaded.
    """
    from huggingface_hub import snapshot_download

    if Path(base_model).is_dir():
        return Path(base_model)
    try:
        patterns = [MODEL_CARD_FILE, *_LICENCE_FILES]
        return Path(snapshot_download(base_model, allow_patterns=patterns))
    except Exception as error:  # The Hub's client raises errors of many kinds.
        raise FileNotFoundError(base_model) from error
