"""The output of `ship`: what was exported, and how much of the adapter's gain it keeps."""

import re
from pathlib import Path
from typing import Any

from rich.console import Console

from mlx_report.analysis.exports import (
    MAX_PLAUSIBLE_SHARE,
    ExportAttempt,
    ExportResult,
    RetainedGain,
)
from mlx_report.analysis.verdict import Evaluation
from mlx_report.export.gguf import GGUF_TYPES, gguf_file_name
from mlx_report.export.modelfile import MODELFILE
from mlx_report.utils.advice import Action
from mlx_report.utils.formatting import format_bytes, format_count, format_number, format_percent
from mlx_report.utils.metrics import ANSWER_LOSS, NLL, PREFERRED, SCORE, Metric
from mlx_report.views import verdicts
from mlx_report.views.as_json import verdict_to_json
from mlx_report.views.terminal import (
    make_console,
    make_table,
    print_action,
    print_field,
    print_statement,
)
from mlx_report.views.wording import Statement


def show_export(export: ExportResult, folder: str, eval_flags: list[str]) -> None:
    """Print an export's scores, where it was written, whether it was verified, and next steps.

    Args:
        folder: The output folder, as the user gave it.
        eval_flags: Flags that make a suggested `eval` command use the same rows and scorer.
    """
    console = make_console()
    attempt = export.final_attempt
    verdict = export.verdict
    if verdict:
        task = export.adapter.task
        scored_by = f", scored by {task.scorer}" if task else ""
        console.print(f"On {format_count(verdict.base.examples, 'held-out row')}{scored_by}:")
        headers, rows = build_score_table(export, export.attempts)
        console.print(make_table(headers, rows, numeric=range(1, len(headers) - 1)), "")
    if export.is_written:
        print_field(console, "Wrote:", f"{folder}, {attempt.name}, {format_bytes(attempt.size)}")
    else:
        print_field(
            console, "Not written:", f"{folder} keeps its earlier shipment, which came out better"
        )
    print_statement(console, describe_export(export))
    if export.has_lost_vision:
        console.print("The base model also sees images. This one has only its language model.")
    if export.outcome == "falls_short":
        print_field(console, "Next:", _suggest_better_format(attempt))
    elif export.is_written:
        _print_next_steps(console, export, folder, eval_flags)


def describe_export(export: ExportResult, *, with_private: bool = True) -> Statement:
    """State whether the reloaded export keeps the adapter's gain. No local path is mentioned.

    Args:
        with_private: Whether the details may quote text from the data.
    """
    verdict = export.verdict
    if verdict is None:
        return Statement("Unverified:", "it loads, but there were no held-out rows to score it on.")
    retained = export.retained_gain(export.final_attempt)
    task = export.final_attempt.reloaded.task
    details = verdicts.list_remarks(verdict, task, with_private=with_private)
    details += _list_caveats(export, retained)
    conclusion = verdicts.describe_verdict(verdict)
    if retained is None or export.outcome == "no_gain":
        return Statement("No gain:", f"{conclusion}.", tone="bad", details=tuple(details))
    baseline = verdicts.name_baseline(retained.baseline, verdict, export.adapter.task)
    gain = f"the adapter's gain in {retained.baseline.metric.heading} over {baseline}"
    text = f"reloaded, it keeps {_format_share(retained)} of {gain}"
    details.insert(0, f"The adapter is {conclusion}.")
    if export.outcome == "falls_short":
        text += f", not {export.keep:.0%}."
        return Statement("Falls short:", text, tone="bad", details=tuple(details))
    return Statement("Verified:", f"{text}.", tone="good", details=tuple(details))


def _list_caveats(export: ExportResult, retained: RetainedGain | None) -> list[str]:
    caveats = []
    if retained and retained.share > MAX_PLAUSIBLE_SHARE:
        caveats.append("More than all of it means that rounding moved it, by luck for the better.")
    if export.verdict and export.verdict.rests_on_loss:
        caveats.append("That rests on loss alone.")
    if not export.has_training_record:
        caveats.append("No record shows that these rows were held out when it was trained.")
    if not export.is_as_trained:
        caveats.append("The base model is not quite the one that the adapter was trained on.")
    return caveats


def _format_share(retained: RetainedGain) -> str:
    return "none" if retained.share <= 0 else format_percent(retained.share, 1)


def build_score_table(
    export: ExportResult, attempts: list[ExportAttempt]
) -> tuple[list[str], list[list[str]]]:
    """Return the headers and rows that compare export formats, the adapter and its baselines."""
    adapter = export.adapter
    metrics = verdicts.select_table_metrics(adapter) or [ANSWER_LOSS]

    def format_row(name: str, evaluation: Evaluation) -> list[str]:
        cells = [_format_comparable_mean(evaluation, adapter, metric) for metric in metrics]
        return [name, *cells, ""]

    if export.is_fused:
        rows = [
            format_row(_name_attempt(export, attempt), attempt.reloaded) for attempt in attempts
        ]
        rows.append(format_row("the adapter", adapter))
    else:
        rows = [format_row("the adapter", attempts[-1].reloaded)]
    if export.verdict:
        rows += verdicts.format_baseline_rows(adapter, export.verdict, metrics)
    headers = ["", *(metric.heading for metric in metrics), "the adapter is"]
    return headers, rows


def _format_comparable_mean(evaluation: Evaluation, adapter: Evaluation, metric: Metric) -> str:
    """Format a metric's mean, or a blank if it covers fewer rows than the adapter's does."""
    measurement = evaluation.measure(metric)
    if not measurement or len(measurement) < len(adapter.measure(metric)):
        return format_number(None)
    return format_number(measurement.mean)


def _name_attempt(export: ExportResult, attempt: ExportAttempt) -> str:
    """Return an export format's name, with its size and the share of the gain that it keeps."""
    retained = export.retained_gain(attempt)
    keeps = f", keeps {_format_share(retained)}" if retained else ""
    return f"{attempt.name} ({format_bytes(attempt.size)}{keeps})"


def _suggest_better_format(attempt: ExportAttempt) -> str:
    """Say what to change when an export keeps too little of the adapter's gain."""
    if attempt.gguf is None:
        return "leave out --bits, or ship the adapter alone, without --fuse"
    if attempt.gguf == GGUF_TYPES[-1]:
        return "llama.cpp does not run this model as MLX does. Update it, or ship with --fuse"
    return "leave out the type after --gguf, and the smallest that passes is taken"


def _print_next_steps(
    console: Console, export: ExportResult, folder: str, eval_flags: list[str]
) -> None:
    """Print how to complete the model card, and how to run and upload the export."""
    if export.hub_base is None:
        blanks = f"base_model and BASE_MODEL in {folder}/README.md"
        print_field(console, "Fill in:", f"{blanks}, since the base is a local folder")
    if export.final_attempt.gguf:
        _print_gguf_commands(console, export, folder, eval_flags)
    else:
        if export.is_fused:
            flags = ["--model", folder]
        else:
            flags = ["--model", export.training_config.model, "--adapter-path", folder]
        generate = Action.from_arguments("Try", "mlx_lm.generate", *flags, *export.example)
        print_action(console, generate)
    if export.outcome in ("verified", "unverified"):
        print_action(console, Action.from_arguments("Upload", "hf", "upload", "OWNER/NAME", folder))


def _print_gguf_commands(
    console: Console, export: ExportResult, folder: str, eval_flags: list[str]
) -> None:
    """Print the commands that serve a GGUF export with llama.cpp and Ollama, and test it there."""

    def print_test_command(*endpoint: str) -> None:
        if export.adapter.task is not None:
            command = ["mlx_report", "eval", export.source, *eval_flags, "--endpoint", *endpoint]
            print_action(console, Action.from_arguments("Test", *command))

    file = Path(folder, gguf_file_name(export.final_attempt.gguf or ""))
    print_action(console, Action.from_arguments("Serve", "llama-server", "--jinja", "-m", file))
    print_test_command("http://localhost:8080")
    if export.no_modelfile_reason is not None:
        console.print(f"There is no Modelfile for Ollama, since {export.no_modelfile_reason}.")
        return
    name = re.sub(r"[^a-z0-9]+", "-", Path(folder).resolve().name.lower()).strip("-") or "model"
    modelfile = Path(folder, MODELFILE)
    create = Action.from_arguments("Or in Ollama", "ollama", "create", name, "-f", modelfile)
    print_action(console, create)
    print_test_command("http://localhost:11434", "--served-model", name)
    if export.usage.has_system_prompt:
        console.print("The Modelfile leaves out your system prompt. Send it, or add a SYSTEM line.")


def as_json(export: ExportResult, folder: str) -> dict[str, Any]:
    """Return the output of `ship --json`. The last attempt's keys are repeated at the top level."""
    attempts = [_attempt_to_json(export, attempt) for attempt in export.attempts]
    adapter = export.adapter
    means = adapter.metric_means()
    verdict = verdict_to_json(export.verdict)
    return {
        "path": folder if export.is_written else None,
        "outcome": export.outcome,
        **attempts[-1],
        "modelfile": bool(export.final_attempt.gguf) and export.no_modelfile_reason is None,
        "step": adapter.step,
        "scorer": adapter.task.scorer if adapter.task else None,
        "adapter_score": means.get(SCORE),
        "verdict": verdict,
        "base_nll": adapter.measure(NLL, "base").mean if adapter.losses else None,
        "adapter_nll": means.get(NLL),
        "interval": adapter.nll_interval,
        "examples": verdict["examples"] if verdict else 0,
        "leaked": verdict["leaked"] if verdict else None,
        "tried": attempts,
    }


def _attempt_to_json(export: ExportResult, attempt: ExportAttempt) -> dict[str, Any]:
    means = attempt.reloaded.metric_means()
    gains = {
        "gain_kept": export.retained_gain(attempt),
        "score_kept": export.retained_task_gain(attempt),
        "loss_kept": export.retained_loss_gain(attempt),
    }
    return {
        "bits": attempt.bits,
        "gguf": attempt.gguf,
        "bytes": attempt.size,
        "score": means.get(SCORE),
        "preferred": means.get(PREFERRED),
        "answer_loss": means.get(ANSWER_LOSS),
        "nll": means.get(NLL),
        **{key: gain.share if gain else None for key, gain in gains.items()},
    }
