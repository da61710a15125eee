"""The commands that train: from a job's ending to an exit code."""

import os
from importlib import import_module
from pathlib import Path
from typing import Any

from mlx_report.api.ending import report_ending, write_run_page
from mlx_report.callbacks.delivery import notifications
from mlx_report.cli.parser import LAUNCHERS
from mlx_report.integrations.trainer_protocol import TrainerIntegration
from mlx_report.runs.layout import RUNS_DIR
from mlx_report.runs.migrations import RETIRED_SETTINGS
from mlx_report.runs.run import StoredRun
from mlx_report.runs.weights import relocate_paths
from mlx_report.training.launch import Launch, LaunchContext
from mlx_report.utils.messages import UsageError, warn
from mlx_report.utils.system.secrets import MASK
from mlx_report.utils.training_callback import StopTraining
from mlx_report.utils.training_config import Role


def launch(launcher: str, argv: list[str]) -> int:
    command = ["mlx_report.lora"] if launcher == "lora" else ["mlx_report", launcher]
    return _run(launcher, argv, LaunchContext(report_ending, write_run_page, [*command, *argv]), {})


def resume(run: StoredRun, argv: list[str]) -> int:
    """Continue a run with its stored settings, and the flags in `argv` on top."""
    launcher = run.launcher
    if launcher is None or launcher not in LAUNCHERS:
        raise UsageError(
            f"{run.path} was not made by one of the launchers. A loop of your own resumes with "
            "Protector(resume=True)"
        )
    path = run.path.resolve()
    if path.parent.name != RUNS_DIR:
        raise UsageError(
            f"{run.path} has to be in a folder named {RUNS_DIR}, inside an adapter folder"
        )
    stored = {name: value for name, value in run.config.items() if name != "data_fingerprint"}
    if MASK in (targets := stored.get("notify") or []):
        stored["notify"] = [target for target in targets if target != MASK]
        if notifications.TARGETS_VARIABLE not in os.environ and "--notify" not in " ".join(argv):
            warn(
                "a notice's URL is not stored. Give --notify again, or set "
                f"{notifications.TARGETS_VARIABLE}"
            )
    if masked := [name for name, value in stored.items() if MASK in str(value)]:
        warn(f"secrets in {', '.join(masked)} were not stored; give them again if they are needed")
    folder, trainer = path.parent.parent, load_trainer(launcher)
    training_config = relocate_paths(
        trainer.training_config.from_values(stored), folder, run.environment.get("directory")
    )
    spent = [*training_config.names_with_role(Role.FIRST_START), *RETIRED_SETTINGS]
    stored = {name: value for name, value in training_config.values.items() if name not in spent}
    stored |= trainer.get_output_settings(training_config, Path(os.path.relpath(folder))) | {
        "resume": True
    }
    return _run(
        launcher,
        argv,
        LaunchContext(
            report_ending, write_run_page, ["mlx_report", "resume"], chosen_run=StoredRun(path)
        ),
        stored,
    )


def _run(launcher: str, argv: list[str], caller: LaunchContext, stored: dict[str, Any]) -> int:
    try:
        load_trainer(launcher).parse(argv, stored, lambda job: Launch(launcher, job, caller).run())
    except StopTraining:  # Only a divergence gets this far, and the summary has named it.
        return 1
    return 0


def load_trainer(launcher: str) -> TrainerIntegration:
    """Raises UsageError if its package is not installed."""
    trainer: TrainerIntegration = import_module(LAUNCHERS[launcher].module).TRAINER
    return trainer
