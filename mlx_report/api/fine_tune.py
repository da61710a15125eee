"""`fine_tune()`: `mlx_report.lora` as a Python function."""

from typing import Any

from mlx_report.api.run_end import report_run_end, write_run_page
from mlx_report.api.runs import Run
from mlx_report.callbacks.chaining import find_chain_links
from mlx_report.integrations.mlx_lm.settings import build_parser, config_from_keywords
from mlx_report.integrations.sweep_trial import SweepTrial
from mlx_report.training.launch import Launch, LaunchContext
from mlx_report.training.lora.fine_tune import train
from mlx_report.utils.messages import UsageError
from mlx_report.utils.training_callback import TrainingCallback


def fine_tune(*, callback: TrainingCallback | None = None, **settings: Any) -> Run:
    """Fine-tune as `mlx_report.lora` does, and return the run.

    It works in a thread and in a notebook. Calls from several threads take turns.

    Example:
        run = fine_tune(model="mlx_model", data="data", iters=600, early_stop=3)
        print(run.status, run.best.path)

    Args:
        callback: Gets each report after the journal does. It may raise `StopTraining`.
        settings: The YAML keys, ours and mlx-lm's. `train` is true by default. Under a W&B
            sweep agent, the trial's values win over these.

    Raises:
        UsageError: A setting, the model or the data cannot be used.
        StopTraining: Training diverged.
        KeyboardInterrupt: After Ctrl-C, once the run is saved.
    """
    trial = SweepTrial(build_parser())
    training_config = config_from_keywords(trial.rewrite_keywords(settings))
    training_config = training_config.with_changes(**trial.get_changes(training_config.values))
    if not training_config.train:
        raise UsageError(
            "fine_tune() always trains. To test without training, use mlx_report.lora --test"
        )
    context = LaunchContext(report_run_end, write_run_page, callback=callback)
    # A callback that is a reporter joins the run, and so can log any key into it.
    run = train(
        training_config,
        lambda job: Launch("lora", job, context).run(),
        caller_logs_metrics=bool(find_chain_links(callback)),
    )
    return Run(run.path)
