"""Which runs can be compared, and which are repeats of one training config with other seeds."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from pathlib import Path
from typing import Any

from mlx_report.analysis.data_changes import compare_rows, read_row_counts
from mlx_report.runs.base_model import find_base_differences
from mlx_report.runs.migrations import RETIRED_SETTINGS
from mlx_report.runs.run import StoredRun
from mlx_report.utils.config import flatten_config
from mlx_report.utils.formatting import format_count
from mlx_report.utils.training_config import Role, TrainingConfig

_TRAIN_DATA = "train_data"
_FINGERPRINT_NAMES = {"data_fingerprint.train": _TRAIN_DATA, "data_fingerprint.valid": "valid_data"}
_SEED_SETTING = re.compile(r"(^|[._-])seed$|random_state$", re.IGNORECASE)
_OUTPUT_SETTING = re.compile(
    r"(^|\.)(save|out|output|log|checkpoint|ckpt|run|results?)_?(dir|path|folder|name|id)$"
)


def find_config_differences(runs: list[StoredRun]) -> dict[str, list[Any]]:
    """Return each setting that differs between the runs, with its values in the runs' order."""
    configs = [flatten_config(run.config) for run in runs]
    ignored = {*TrainingConfig.names_with_role(Role.LABEL), *RETIRED_SETTINGS}
    if all(run.training_config.model for run in runs) and not have_different_models(runs):
        ignored.add("model")
    fingerprints = [run.training_config.data_fingerprint for run in runs]
    if all(fingerprints) and not _any_differ(fingerprints):  # The same files, whatever their path.
        ignored.add("data")
    names = dict.fromkeys(name for config in configs for name in config if name not in ignored)
    settings = {name: [config.get(name) for config in configs] for name in names}
    return {name: values for name, values in settings.items() if _any_differ(values)}


def find_readable_differences(runs: list[StoredRun]) -> dict[str, list[Any]]:
    """Return the settings that differ, with data files numbered v1, v2 and so on, oldest first."""
    differences = {}
    for name, values in find_config_differences(runs).items():
        if name not in _FINGERPRINT_NAMES:
            differences[name] = values
            continue
        versions: dict[str, str] = {}
        for _, value in sorted(zip(runs, values, strict=True), key=lambda pair: pair[0].started):
            if value is not None:
                versions.setdefault(str(value), f"v{len(versions) + 1}")
        differences[_FINGERPRINT_NAMES[name]] = [versions.get(str(value)) for value in values]
    return differences


def describe_config_differences(runs: list[StoredRun]) -> dict[str, list[Any]]:
    """Return the settings that differ, and how each training set's rows differ from the oldest."""
    differences = find_readable_differences(runs)
    versions = differences.get(_TRAIN_DATA)
    if versions is None:
        return differences
    rows_by_version = {}
    for run, version in zip(runs, versions, strict=True):
        if version and version not in rows_by_version and (rows := read_row_counts(run)):
            rows_by_version[version] = rows
    descriptions = {}
    for version, rows in rows_by_version.items():
        descriptions[version] = f"{version}, {format_count(rows.total(), 'row')}"
        if version != "v1" and "v1" in rows_by_version:
            descriptions[version] += f": {compare_rows(rows_by_version['v1'], rows).describe()}"
    differences[_TRAIN_DATA] = [descriptions.get(version, version) for version in versions]
    return differences


def have_different_models(runs: list[StoredRun]) -> bool:
    """Return whether the runs were trained on different base models.

    Checksums decide where the runs have them, because two paths may lead to one model, and one
    path may have held two.
    """
    if find_base_differences(*(run.base for run in runs), ignore_tokenization=True):
        return True
    if all(run.base.weights for run in runs) or all(run.base.sums for run in runs):
        return False
    return _any_differ(resolve_model_path(run) for run in runs if run.training_config.model)


def have_different_data(runs: list[StoredRun]) -> bool:
    """Return whether the runs were validated on different data.

    Fingerprints decide where the runs have them, because a path cannot tell a moved file from an
    edited one.
    """
    fingerprints = [(run.training_config.data_fingerprint or {}).get("valid") for run in runs]
    if all(fingerprints):
        return _any_differ(fingerprints)
    conflicting = _find_conflicting_settings(runs)
    return any(name.split(".")[0] in ("data", "dataset", "hf_dataset") for name in conflicting)


def have_same_model_and_data(runs: list[StoredRun]) -> bool:
    """Return whether the runs share their base model and data, wherever those are stored."""
    differences = find_config_differences(runs)
    if "model" in differences or "data" in differences:
        return False
    return not have_different_models(runs)


def describe_token_mismatches(runs: list[StoredRun]) -> list[str]:
    """Describe the differing settings that decide which tokens count in the loss, like masking."""
    conflicting = _find_conflicting_settings(runs)
    descriptions = [
        spec.tokens
        for run in runs
        for spec in run.training_config.get_specs().values()
        if spec.name in conflicting and spec.tokens
    ]
    return list(dict.fromkeys(descriptions))


def map_copies_to_originals(runs: list[StoredRun]) -> dict[StoredRun, StoredRun]:
    """Map each run to the first run that it is a copy of, or else to itself.

    A copy that was trained further counts as a separate run.
    """
    first_by_identity: dict[Hashable, StoredRun] = {}
    originals = {}
    for run in runs:
        best = (run.best.step, run.best.value) if run.best else None
        originals[run] = first_by_identity.setdefault((run.id, run.summary.step, best), run)
    return originals


def group_by_config(runs: list[StoredRun]) -> list[list[StoredRun]]:
    """Group the runs that differ only in their seed, keeping their order."""
    groups: list[list[StoredRun]] = []
    groups_by_key: dict[Hashable, list[list[StoredRun]]] = defaultdict(list)
    for run in runs:
        # A diverged run counts, or its config would be judged by the surviving seeds alone.
        is_complete = run.config and run.status in ("finished", "stopped", "diverged")
        candidates = groups_by_key[make_config_key(run)] if is_complete else []
        for group in candidates:
            if have_same_model_and_data([group[0], run]):
                group.append(run)
                break
        else:
            new_group = [run]
            candidates.append(new_group)
            groups.append(new_group)
    if len(groups) == 1 and not get_seeds(runs[0]):
        # The runs may differ in something that their configs do not record.
        return [[run] for run in runs]
    return groups


def get_seeds(run: StoredRun) -> tuple[str, ...]:
    """Return the run's seeds, under any common name such as `random_seed` or `train.seed`."""
    config = flatten_config(run.config)
    return tuple(str(value) for name, value in config.items() if _SEED_SETTING.search(name))


def make_config_key(run: StoredRun, ignore: Collection[str] = ()) -> Hashable:
    """Return a key that is equal for runs with the same hyperparameters, apart from the seed.

    The model and the data are not part of it: `have_same_model_and_data` compares those.

    Args:
        run: The run whose config is read.
        ignore: Further settings to exclude, by the last part of their dotted name.
    """
    settings = []
    for name, value in flatten_config(run.config).items():
        if value is None or is_incidental_setting(name) or name in ("model", "data"):
            continue
        if name.rpartition(".")[2] not in ignore:
            settings.append((name, repr(value) if isinstance(value, list) else value))
    return frozenset(settings)


@functools.cache
def is_incidental_setting(setting: str) -> bool:
    """Return whether repeats of one config may differ in a setting, like a seed or output path."""
    incidental_names = (
        *TrainingConfig.names_with_role(Role.LABEL),
        *TrainingConfig.names_with_role(Role.MONITORING),
        *RETIRED_SETTINGS,
    )
    if setting in incidental_names:
        return True
    return bool(_SEED_SETTING.search(setting) or _OUTPUT_SETTING.search(setting))


def resolve_model_path(run: StoredRun) -> str:
    """Return the real path of the run's base model, or its name if there is no such path."""
    name = run.training_config.model
    path = Path(str(run.environment.get("directory") or "."), name)
    if os.path.exists(path):  # noqa: PTH110 - Path.exists raises for a path that cannot be read.
        return os.path.realpath(path)
    return os.path.normpath(name)


def _find_conflicting_settings(runs: list[StoredRun]) -> set[str]:
    """Return the settings whose values differ among the runs that have a value for them."""
    return {
        name
        for name, values in find_config_differences(runs).items()
        if _any_differ(value for value in values if value is not None)
    }


def _any_differ(values: Iterable[Any]) -> bool:
    value_list = list(values)
    return any(value != value_list[0] for value in value_list)
