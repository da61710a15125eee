"""The commands that train: `lora`, `vlm`, `lm-lora` and `resume`."""

import os
from importlib import import_module
from pathlib import Path
from typing import Any

from mlx_report.api.run_end import report_run_end, write_run_page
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
    """Train with one of the `LAUNCHERS`, and return the exit code."""
    command = ["mlx_report.lora"] if launcher == "lora" else ["mlx_report", launcher]
    context = LaunchContext(report_run_end, write_run_page, [*command, *argv])
    return _train(launcher, argv, context, {})


def resume(run: StoredRun, argv: list[str]) -> int:
    """Continue a run with its stored settings, and the flags in `argv` on top."""
    launcher = run.launcher
    if launcher is None or launcher not in LAUNCHERS:
        raise UsageError(
            f"{run.path} was not started by the lora, vlm or lm-lora command. To resume your own "
            "training loop, use Protector(resume=True)"
        )
    path = run.path.resolve()
    if path.parent.name != RUNS_DIR:
        raise UsageError(
            f"{run.path} must be in a folder named {RUNS_DIR}, inside an adapter folder"
        )
    trainer = load_trainer(launcher)
    adapter_folder = path.parent.parent
    training_config = relocate_paths(
        trainer.training_config.from_values(_read_stored_settings(run, argv)),
        adapter_folder,
        run.environment.get("directory"),
    )
    not_for_resuming = [*training_config.names_with_role(Role.FIRST_START), *RETIRED_SETTINGS]
    settings = {
        name: value
        for name, value in training_config.values.items()
        if name not in not_for_resuming
    }
    settings |= trainer.get_output_settings(training_config, Path(os.path.relpath(adapter_folder)))
    settings["resume"] = True
    context = LaunchContext(
        report_run_end, write_run_page, ["mlx_report", "resume"], chosen_run=StoredRun(path)
    )
    return _train(launcher, argv, context, settings)


def _read_stored_settings(run: StoredRun, argv: list[str]) -> dict[str, Any]:
    """Return a run's settings, and warn about secrets that were masked when they were stored."""
    settings = {name: value for name, value in run.config.items() if name != "data_fingerprint"}
    targets = settings.get("notify") or []
    if MASK in targets:
        settings["notify"] = [target for target in targets if target != MASK]
        if notifications.TARGETS_VARIABLE not in os.environ and "--notify" not in " ".join(argv):
            warn(
                "notification URLs are not stored. Pass --notify again, or set "
                f"{notifications.TARGETS_VARIABLE}"
            )
    masked = [name for name, value in settings.items() if MASK in str(value)]
    if masked:
        warn(f"secrets in {', '.join(masked)} were not stored; pass them again if they are needed")
    return settings


def _train(launcher: str, argv: list[str], context: LaunchContext, settings: dict[str, Any]) -> int:
    """Parse `argv` over the stored `settings`, and train. Return 1 if training diverges."""
    trainer = load_trainer(launcher)
    try:
        trainer.parse(argv, settings, lambda job: Launch(launcher, job, context).run())
    except StopTraining:  # Only a divergence gets this far, and the summary has named it.
        return 1
    return 0


def load_trainer(launcher: str) -> TrainerIntegration:
    """Import a launcher's trainer. Raises UsageError if its package is not installed."""
    trainer: TrainerIntegration = import_module(LAUNCHERS[launcher].module).TRAINER
    return trainer
