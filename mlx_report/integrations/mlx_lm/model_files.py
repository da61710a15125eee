"""The settings and the code of a model that is handed on: only what it is known to need.

Numbers are harmless. Of texts, those stay that are listed here, or that mlx-lm or Transformers
reads for this kind of model.
"""

import contextlib
import dataclasses
import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlx_report.integrations.mlx_lm.models import ModelBundle
from mlx_report.runs.layout import MODEL_CONFIG_FILE
from mlx_report.utils.system.secrets import is_secret_name
from mlx_report.utils.training_config import is_plain_word

Names = tuple[str, ...]  # a setting's, after those of the sections that it is in

_GENERATION_CONFIG = "generation_config.json"
_OF_ANY_MODEL = set(
    """
    architectures auto_map dtype model_file model_type quantization quantization_config
    rope_parameters rope_scaling torch_dtype transformers_version
    """.split()
)
_OF_ANY_TOKENIZER = set(
    """
    auto_map backend chat_template_type errors model_input_names padding_side prepend_scheme
    processor_class tokenizer_class tool_parser_type truncation_side
    """.split()
)
_OF_GENERATING = {"cache_implementation", "transformers_version"}
_TAGS = ("__float__", "__type")  # Transformers marks infinities and added tokens with these.
# A word or a pattern of layers. Remote code may have its repository in front.
_IDENTIFIER = re.compile(r"([\w.-]+/[\w.-]+--)?[\w.+*-]*")
_LEFT_OUT = object()


def finish_folder(model: ModelBundle, origin: Path, folder: Path, *, with_code: bool) -> None:
    """Add what the base's folder has for generating, and keep each settings file to the list."""
    if (origin / _GENERATION_CONFIG).exists():
        shutil.copyfile(origin / _GENERATION_CONFIG, folder / _GENERATION_CONFIG)
    known, vocabulary = _OF_ANY_MODEL | _read_by_the_loaders(model), model.tokenizer.get_vocab()

    def is_of_the_tokenizer(names: Names, text: str) -> bool:
        is_a_token = text in vocabulary and any("token" in name for name in names)
        is_listed = _is_listed(_OF_ANY_TOKENIZER, names, text)
        return is_a_token or is_listed or names[0] == "chat_template" or names[-1] in _TAGS

    def is_of_generating(names: Names, text: str) -> bool:
        return names[0] == "stop_strings" or _is_listed(_OF_GENERATING, names, text)

    config = _keep_only(
        folder / MODEL_CONFIG_FILE, lambda names, text: _is_listed(known, names, text)
    )
    of_the_tokenizer = _keep_only(folder / "tokenizer_config.json", is_of_the_tokenizer)
    _keep_only(folder / _GENERATION_CONFIG, is_of_generating)
    for path in _code_named_by([config, of_the_tokenizer], origin) if with_code else ():
        shutil.copyfile(path, folder / path.name)


def _read_by_the_loaders(model: ModelBundle) -> set[str]:
    from transformers import CONFIG_MAPPING

    names: set[str] = set()
    for holder in ("args", "config"):
        if dataclasses.is_dataclass(arguments := getattr(model.network, holder, None)):
            names.update(field.name for field in dataclasses.fields(arguments))
    with contextlib.suppress(Exception):  # Transformers may not know it, or have no defaults.
        names.update(CONFIG_MAPPING[model.config["model_type"]]().to_dict())
    return names


def _is_listed(listed: set[str], names: Names, text: str) -> bool:
    is_a_note = any(name.startswith("_") and name not in _TAGS for name in names)
    is_private = is_a_note or any(map(is_secret_name, names))
    return names[0] in listed and not is_private and bool(_IDENTIFIER.fullmatch(text))


def _keep_only(path: Path, may_stay: Callable[[Names, str], bool]) -> dict[str, Any]:
    """Rewrite a JSON file with only the texts that may stay, and return what it then holds."""

    def kept(value: Any, names: Names) -> Any:
        if isinstance(value, str):
            return value if may_stay(names, value) else _LEFT_OUT
        if isinstance(value, list):
            items = [kept(item, names) for item in value]
            return _LEFT_OUT if _LEFT_OUT in items else items
        if isinstance(value, dict):
            pairs = (
                (name, kept(value[name], (*names, name))) for name in filter(is_plain_word, value)
            )
            return {name: item for name, item in pairs if item is not _LEFT_OUT}
        return value

    if not path.exists():
        return {}
    try:
        settings: dict[str, Any] = kept(json.loads(path.read_bytes()), ())
    except ValueError:  # mlx-lm passes over a generation config that is no JSON.
        path.unlink()
        return {}
    path.write_text(json.dumps(settings, indent=2))
    return settings


def _code_named_by(configs: list[dict[str, Any]], origin: Path) -> set[Path]:
    """With what it imports. A local model's folder can hold its owner's scripts too."""
    from transformers.dynamic_module_utils import get_relative_import_files

    named = json.dumps([[each.get("auto_map"), each.get("model_file")] for each in configs])
    modules = {origin / f"{module}.py" for module in re.findall(r'(?:"|--)(\w+)\.\w+"', named)}
    present = {path for path in modules if path.exists()}
    return present | {Path(each) for path in present for each in get_relative_import_files(path)}
