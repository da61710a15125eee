"""Strip private text from an exported model's config files, and copy only the code that it needs.

Numbers are harmless, and always stay. A string stays only if its setting is listed here, or if
mlx-lm or Transformers reads that setting for this type of model.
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

KeyPath = tuple[str, ...]  # the keys that lead to a value in nested JSON, outermost first

_GENERATION_CONFIG = "generation_config.json"
_COMMON_MODEL_KEYS = set(
    """
    architectures auto_map dtype model_file model_type quantization quantization_config
    rope_parameters rope_scaling torch_dtype transformers_version
    """.split()
)
_COMMON_TOKENIZER_KEYS = set(
    """
    auto_map backend chat_template_type errors model_input_names padding_side prepend_scheme
    processor_class tokenizer_class tool_parser_type truncation_side
    """.split()
)
_GENERATION_KEYS = {"cache_implementation", "transformers_version"}
_TYPE_TAGS = ("__float__", "__type")  # Transformers tags infinities and added tokens.
# A word or a pattern of layers. Remote code may have its repository in front.
_IDENTIFIER = re.compile(r"([\w.-]+/[\w.-]+--)?[\w.+*-]*")
_DROPPED = object()


def sanitize_exported_files(
    model: ModelBundle, origin: Path, folder: Path, *, with_code: bool
) -> None:
    """Copy the base's generation config to an export, and strip private text from its configs.

    Args:
        origin: The base model's folder.
        folder: The exported model's folder.
        with_code: Also copy the Python files that the configs refer to.
    """
    if (origin / _GENERATION_CONFIG).exists():
        shutil.copyfile(origin / _GENERATION_CONFIG, folder / _GENERATION_CONFIG)
    model_keys = _COMMON_MODEL_KEYS | _find_keys_read_by_loaders(model)
    vocabulary = model.tokenizer.get_vocab()

    def is_model_setting(keys: KeyPath, text: str) -> bool:
        return _is_allowed_identifier(model_keys, keys, text)

    def is_tokenizer_setting(keys: KeyPath, text: str) -> bool:
        is_token = text in vocabulary and any("token" in key for key in keys)
        is_allowed = _is_allowed_identifier(_COMMON_TOKENIZER_KEYS, keys, text)
        return is_token or is_allowed or keys[0] == "chat_template" or keys[-1] in _TYPE_TAGS

    def is_generation_setting(keys: KeyPath, text: str) -> bool:
        return keys[0] == "stop_strings" or _is_allowed_identifier(_GENERATION_KEYS, keys, text)

    config = _filter_json_file(folder / MODEL_CONFIG_FILE, is_model_setting)
    tokenizer_config = _filter_json_file(folder / "tokenizer_config.json", is_tokenizer_setting)
    _filter_json_file(folder / _GENERATION_CONFIG, is_generation_setting)
    if with_code:
        for path in _find_referenced_code([config, tokenizer_config], origin):
            shutil.copyfile(path, folder / path.name)


def _find_keys_read_by_loaders(model: ModelBundle) -> set[str]:
    """Return the config keys that mlx-lm or Transformers reads for this type of model."""
    from transformers import CONFIG_MAPPING

    keys: set[str] = set()
    for attribute in ("args", "config"):
        arguments = getattr(model.network, attribute, None)
        if dataclasses.is_dataclass(arguments):
            keys.update(field.name for field in dataclasses.fields(arguments))
    with contextlib.suppress(Exception):  # Transformers may not know the type, or have no defaults.
        keys.update(CONFIG_MAPPING[model.config["model_type"]]().to_dict())
    return keys


def _is_allowed_identifier(allowed_keys: set[str], keys: KeyPath, text: str) -> bool:
    """Return whether `text` is a plain identifier, under an allowed key and no private one."""
    is_internal = any(key.startswith("_") and key not in _TYPE_TAGS for key in keys)
    is_private = is_internal or any(is_secret_name(key) for key in keys)
    return keys[0] in allowed_keys and not is_private and bool(_IDENTIFIER.fullmatch(text))


def _filter_json_file(path: Path, should_keep: Callable[[KeyPath, str], bool]) -> dict[str, Any]:
    """Rewrite a JSON file without the strings that `should_keep` rejects, and return the rest."""
    if not path.exists():
        return {}
    try:
        settings: dict[str, Any] = _filter_value(json.loads(path.read_bytes()), (), should_keep)
    except ValueError:  # mlx-lm ignores a generation config that is not JSON.
        path.unlink()
        return {}
    path.write_text(json.dumps(settings, indent=2))
    return settings


def _filter_value(value: Any, keys: KeyPath, should_keep: Callable[[KeyPath, str], bool]) -> Any:
    """Return a JSON value without its rejected strings, or `_DROPPED` if all of it must go."""
    if isinstance(value, str):
        return value if should_keep(keys, value) else _DROPPED
    if isinstance(value, list):
        items = [_filter_value(item, keys, should_keep) for item in value]
        return _DROPPED if _DROPPED in items else items
    if isinstance(value, dict):
        entries = {
            key: _filter_value(item, (*keys, key), should_keep)
            for key, item in value.items()
            if is_plain_word(key)
        }
        return {key: item for key, item in entries.items() if item is not _DROPPED}
    return value


def _find_referenced_code(configs: list[dict[str, Any]], origin: Path) -> set[Path]:
    """Return the Python files in `origin` that the configs name, and those that they import.

    A local model's folder can also hold its owner's scripts, which must not be copied.
    """
    from transformers.dynamic_module_utils import get_relative_import_files

    references = [[config.get("auto_map"), config.get("model_file")] for config in configs]
    modules = re.findall(r'(?:"|--)(\w+)\.\w+"', json.dumps(references))
    paths = {origin / f"{module}.py" for module in modules}
    existing = {path for path in paths if path.exists()}
    imported = {Path(file) for path in existing for file in get_relative_import_files(path)}
    return existing | imported
