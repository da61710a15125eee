"""Which runs measure the same thing, and which are one recipe with different seeds."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from pathlib import Path
from typing import Any

from mlx_report.runs.base_model import find_base_differences
from mlx_report.runs.migrations import RETIRED_SETTINGS
from mlx_report.runs.run import StoredRun
from mlx_report.utils.config import flatten_config
from mlx_report.utils.training_config import Role, TrainingConfig

_SEED = re.compile(r"(^|[._-])seed$|random_state$", re.IGNORECASE)
_WHERE_IT_WRITES = re.compile(
    r"(^|\.)(save|out|output|log|checkpoint|ckpt|run|results?)_?(dir|path|folder|name|id)$"
)


def find_config_differences(runs: list[StoredRun]) -> dict[str, list[Any]]:
    """Each setting that is not the same in all, with its values in the order of the runs."""
    configs = [flatten_config(run.config) for run in runs]
    ignored = {*TrainingConfig.names_with_role(Role.LABEL), *RETIRED_SETTINGS}
    if _share_a_model(runs):
        ignored.add("model")
    fingerprints = [run.recipe.data_fingerprint for run in runs]
    if all(fingerprints) and not _differ(fingerprints):  # the same files, whatever their path
        ignored.add("data")
    names = dict.fromkeys(name for config in configs for name in config if name not in ignored)
    settings = {name: [config.get(name) for config in configs] for name in names}
    return {name: values for name, values in settings.items() if _differ(values)}


def have_different_models(runs: list[StoredRun]) -> bool:
    """Two paths to one model are one model, and one path may have held two."""
    if find_base_differences(*(run.base for run in runs), ignore_tokenization=True):
        return True
    if all(run.base.weights for run in runs) or all(run.base.sums for run in runs):
        return False
    return _differ(resolve_model_path(run) for run in runs if run.recipe.model)


def have_different_data(runs: list[StoredRun]) -> bool:
    """A fingerprint tells a moved file from an edited one, which a path cannot."""
    fingerprints = [(run.recipe.data_fingerprint or {}).get("valid") for run in runs]
    if all(fingerprints):
        return _differ(fingerprints)
    return any(name.split(".")[0] in ("data", "dataset", "hf_dataset") for name in _set_apart(runs))


def token_settings_that_differ(runs: list[StoredRun]) -> list[str]:
    """In words, those that decide which tokens a loss is of."""
    apart = _set_apart(runs)
    settings = [
        each for run in runs for each in run.recipe.get_specs().values() if each.name in apart
    ]
    return list(dict.fromkeys(each.tokens for each in settings if each.tokens))


def originals(runs: list[StoredRun]) -> dict[StoredRun, StoredRun]:
    """For each run, the first that it is a copy of, or itself. A copy that went on is its own."""
    first: dict[object, StoredRun] = {}
    return {
        run: first.setdefault(
            (run.id, run.summary.step, run.best and (run.best.step, run.best.value)), run
        )
        for run in runs
    }


def seed_groups(runs: list[StoredRun]) -> list[list[StoredRun]]:
    """The runs in their order, with those together that differ in nothing but the seed."""
    groups: list[list[StoredRun]] = []
    alike: dict[Hashable, list[list[StoredRun]]] = defaultdict(list)
    for run in runs:
        # One that diverged counts, or its setting would be judged by the survivors.
        is_whole = run.config and run.status in ("finished", "stopped", "diverged")
        candidates = alike[setting_key(run)] if is_whole else []
        group = next((each for each in candidates if have_one_task([each[0], run])), None)
        if group is None:
            candidates.append(group := [])
            groups.append(group)
        group.append(run)
    if len(groups) == 1 and not seeds(runs[0]):  # What differs may not be in their settings.
        return [[run] for run in runs]
    return groups


def seeds(run: StoredRun) -> tuple[str, ...]:
    """Under any usual name, such as `random_seed` or `train.seed`."""
    return tuple(str(v) for name, v in flatten_config(run.config).items() if _SEED.search(name))


def setting_key(run: StoredRun, but: Collection[str] = ()) -> Hashable:
    """Equal for runs that train alike, seed apart. `have_one_task` compares model and data."""
    return frozenset(
        (name, repr(value) if isinstance(value, list) else value)
        for name, value in flatten_config(run.config).items()
        if not (value is None or is_incidental_setting(name) or name in ("model", "data"))
        and name.rpartition(".")[2] not in but
    )


@functools.cache
def is_incidental_setting(setting: str) -> bool:
    """Whether runs of one setting may differ in it."""
    ours = (
        *TrainingConfig.names_with_role(Role.LABEL),
        *TrainingConfig.names_with_role(Role.MONITORING),
        *RETIRED_SETTINGS,
    )
    return setting in ours or bool(_SEED.search(setting) or _WHERE_IT_WRITES.search(setting))


def have_one_task(runs: list[StoredRun]) -> bool:
    """The same model and data, wherever those lie."""
    return find_config_differences(runs).keys().isdisjoint(
        ("model", "data")
    ) and not have_different_models(runs)


def _share_a_model(runs: list[StoredRun]) -> bool:
    return all(run.recipe.model for run in runs) and not have_different_models(runs)


def resolve_model_path(run: StoredRun) -> str:
    name = run.recipe.model
    path = Path(str(run.environment.get("directory") or "."), name)
    return os.path.realpath(path) if os.path.exists(path) else os.path.normpath(name)  # noqa: PTH110


def _set_apart(runs: list[StoredRun]) -> set[str]:
    """The settings that differ among the runs that have them."""
    given = {
        name: [v for v in row if v is not None]
        for name, row in find_config_differences(runs).items()
    }
    return {name for name, values in given.items() if _differ(values)}


def _differ(values: Iterable[Any]) -> bool:
    listed = list(values)
    return any(value != listed[0] for value in listed)
