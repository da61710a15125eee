"""Which runs measure the same thing, and which are one recipe with different seeds."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..core.config import flat_config
from ..core.recipe import Recipe
from ..core.settings import Role
from ..store.base import what_differs
from ..store.migrations import RETIRED_SETTINGS
from ..store.run import Run


def differences(runs: list[Run]) -> dict[str, list[Any]]:
    """Each setting that is not the same in all, with its values in the order of the runs."""
    configs = [flat_config(run.config) for run in runs]
    ignored = {*Recipe.names(Role.LABEL), *RETIRED_SETTINGS}
    if _share_a_model(runs):
        ignored.add("model")
    fingerprints = [run.recipe.data_fingerprint for run in runs]
    if all(fingerprints) and not _differ(fingerprints):  # the same files, whatever their path
        ignored.add("data")
    names = dict.fromkeys(name for config in configs for name in config if name not in ignored)
    settings = {name: [config.get(name) for config in configs] for name in names}
    return {name: values for name, values in settings.items() if _differ(values)}


def have_different_models(runs: list[Run]) -> bool:
    """Two paths to one model are one model, and one path may have held two."""
    if what_differs(*(run.base for run in runs), of_the_network=True):
        return True
    if all(run.base.weights for run in runs) or all(run.base.sums for run in runs):
        return False
    return _differ(model_path(run) for run in runs if run.recipe.model)


def have_different_data(runs: list[Run]) -> bool:
    """A fingerprint tells a moved file from an edited one, which a path cannot."""
    fingerprints = [(run.recipe.data_fingerprint or {}).get("valid") for run in runs]
    if all(fingerprints):
        return _differ(fingerprints)
    return any(name.split(".")[0] in ("data", "dataset", "hf_dataset") for name in _set_apart(runs))


def token_settings_that_differ(runs: list[Run]) -> list[str]:
    """In words, those that decide which tokens a loss is of."""
    apart = _set_apart(runs)
    settings = [
        each for run in runs for each in run.recipe.settings().values() if each.name in apart
    ]
    return list(dict.fromkeys(each.tokens for each in settings if each.tokens))


def originals(runs: list[Run]) -> dict[Run, Run]:
    """For each run, the first that it is a copy of, or itself. A copy that went on is its own."""
    first: dict[object, Run] = {}
    return {
        run: first.setdefault(
            (run.id, run.summary.step, run.best and (run.best.step, run.best.value)), run
        )
        for run in runs
    }


def seed_groups(runs: list[Run]) -> list[list[Run]]:
    """The runs in their order, with those together that differ in nothing but the seed."""
    groups: list[list[Run]] = []
    for run in runs:
        if group := next((each for each in groups if _are_one_recipe(each[0], run)), None):
            group.append(run)
        else:
            groups.append([run])
    return groups


def _are_one_recipe(*pair: Run) -> bool:
    if not all("seed" in run.config and run.status in ("finished", "stopped") for run in pair):
        return False
    runs = list(pair)
    is_alike = differences(runs).keys() <= {"seed", *Recipe.names(Role.WATCHES)}
    return is_alike and not have_different_models(runs)


def _share_a_model(runs: list[Run]) -> bool:
    return all(run.recipe.model for run in runs) and not have_different_models(runs)


def model_path(run: Run) -> str:
    name = run.recipe.model
    path = Path(str(run.environment.get("directory") or "."), name)
    return os.path.realpath(path) if os.path.exists(path) else os.path.normpath(name)  # noqa: PTH110


def _set_apart(runs: list[Run]) -> set[str]:
    """The settings that differ among the runs that have them."""
    given = {name: [v for v in row if v is not None] for name, row in differences(runs).items()}
    return {name for name, values in given.items() if _differ(values)}


def _differ(values: Iterable[Any]) -> bool:
    listed = list(values)
    return any(value != listed[0] for value in listed)
