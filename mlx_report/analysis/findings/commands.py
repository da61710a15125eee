"""Commands that a user can paste into a shell, to act on a run or to train it again."""

import itertools
import os
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path, PurePath

from mlx_report.runs.layout import HEADER_FILE, RUNS_DIR
from mlx_report.runs.run import StoredRun
from mlx_report.utils.advice import Action
from mlx_report.utils.system.secrets import MASK

_PACKAGE = "mlx_report"


def get_run_argument(run: StoredRun) -> str:
    """Return the path that names a run in a command: its adapter folder, if no other is in it."""
    folder = run.adapter_folder
    pattern = f"{RUNS_DIR}/*/{HEADER_FILE}"
    headers = itertools.chain(folder.glob(pattern), folder.glob(f"*/{pattern}"))
    run_paths = [header.parent.resolve() for header in itertools.islice(headers, 2)]
    return shorten_path(folder if run_paths == [run.path.resolve()] else run.path)


def make_retrain_action(lead: str, run: StoredRun, changes: Mapping[str, object]) -> Action | None:
    """Return the command that started a run, with some flags changed and a new output folder.

    Args:
        lead: The phrase that introduces the command.
        changes: The new values, by flag.

    Returns:
        None if the run was not started by a command line that can be repeated.
    """
    command = _read_launch_command(run)
    if command is None:
        return None
    config = run.training_config
    is_in_place = _is_in_launch_directory(run)
    folder = _find_unused_folder(run.adapter_folder)
    values = {**changes, config.output_flag: shorten_path(folder) if is_in_place else folder}
    if "--iters" in command:  # `resume` may have extended the run since.
        values = {"--iters": max(config.iters, run.summary.step or 0), **values}
    command = _remove_flags(command, {*values, "--resume", "--run-name", "--stop-at"})
    if config.notify and MASK in config.notify:
        command = _remove_flags(command, {"--notify"})
    if any(MASK in word for word in command):
        return None
    for flag, value in values.items():
        command += [flag, str(value)]
    if is_in_place:
        return Action.from_arguments(lead, *command)
    script = f"cd {shlex.quote(run.environment['directory'])} && {shlex.join(command)}"
    return Action.from_arguments(lead, "sh", "-c", script)


def shorten_path(path: Path) -> str:
    """Return a path for a command, relative to the working directory if it is inside it."""
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return f"./{path}" if str(path).startswith("-") else str(path)


def _read_launch_command(run: StoredRun) -> list[str] | None:
    """Return a run's command line, unless a script, `mlx.launch` or a sweep agent started it."""
    argv = run.environment.get("command")
    if not run.launcher or not isinstance(argv, list) or not argv or run.world_size > 1:
        return None
    if "WANDB_SWEEP_ID" in (run.environment.get("variables") or ()):
        return None
    program = PurePath(str(argv[0]))
    arguments = [str(word) for word in argv[1:]]
    if program.name == f"{_PACKAGE}.lora" or program.parts[-2:] == (_PACKAGE, "lora.py"):
        return [f"{_PACKAGE}.lora", *arguments]
    is_our_program = _PACKAGE in (program.stem, program.parent.name)
    if is_our_program and arguments[:1] == [run.launcher]:
        return [_PACKAGE, *arguments]
    return None


def _is_in_launch_directory(run: StoredRun) -> bool:
    """Return whether the relative paths in a run's command are meant from the working directory."""
    directory = run.environment.get("directory")
    if not isinstance(directory, str) or not os.path.isdir(directory):  # noqa: PTH112 - No raise.
        return True  # The project has moved.
    return Path(directory).samefile(Path.cwd())


def _find_unused_folder(folder: Path) -> Path:
    """Return the first of `folder-2`, `folder-3` and so on that does not exist."""
    folder = Path(os.path.abspath(folder))  # noqa: PTH100 - `resolve` would follow links.
    candidates = (Path(f"{folder}-{number}") for number in itertools.count(2))
    return next(path for path in candidates if not os.path.lexists(path))


def _remove_flags(command: list[str], flags: Collection[str]) -> list[str]:
    """Remove flags and their values, whether written as `--flag value` or as `--flag=value`."""
    kept = []
    is_removing = False
    for word in command:
        if word.startswith("-"):
            is_removing = word.partition("=")[0] in flags
        if not is_removing:
            kept.append(word)
    return kept
