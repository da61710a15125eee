"""The output of `ship`: what was exported, and how much of the adapter's gain it keeps."""

import re
from pathlib import Path
from typing import Any

from msgspec import structs
from rich.console import Console

from mlx_report.analysis.exports import (
    MAX_PLAUSIBLE_SHARE,
    ExportAttempt,
    ExportResult,
    RetainedGain,
    is_successful,
)
from mlx_report.analysis.findings.memorization import Memorization, suggest_training_on_all
from mlx_report.analysis.findings.rules import diagnose_evaluation
from mlx_report.analysis.verdict import Evaluation, Verdict
from mlx_report.export.gguf import GGUF_TYPES, gguf_file_name
from mlx_report.export.modelfile import MODELFILE
from mlx_report.utils.advice import Action
from mlx_report.utils.formatting import format_bytes, format_count, format_percent
from mlx_report.utils.metrics import ANSWER_LOSS, NLL, PREFERRED, SCORE
from mlx_report.views import verdicts
from mlx_report.views.as_json import verdict_to_json
from mlx_report.views.retention import describe_retention, retention_to_json
from mlx_report.views.terminal import (
    make_console,
    print_action,
    print_field,
    print_finding,
    print_side_results,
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
        print_statement(console, build_export_report(export, verdict))
        findings = [] if export.memorization else diagnose_evaluation(export.adapter, export.run)
        for finding in findings:
            print_finding(console, finding.message, finding.advice, alarm=finding.alarm)
        print_side_results(console, describe_retention(export.retention, export.training_config))
        console.print()
    if export.is_written:
        print_field(console, "Wrote:", f"{folder}, {attempt.name}, {format_bytes(attempt.size)}")
    else:
        print_field(
            console, "Not written:", f"{folder} keeps its earlier export, because this one failed"
        )
    print_statement(console, describe_export(export))
    if export.has_lost_vision:
        console.print("The base model also accepts images. The export has only its language model.")
    if export.outcome == "falls_short":
        print_field(console, "Next:", _suggest_better_format(attempt))
    elif export.is_written:
        _print_next_steps(console, export, folder, eval_flags)


def describe_export(export: ExportResult) -> Statement:
    """State whether the reloaded export keeps the adapter's gain. No local path is mentioned."""
    verdict = export.verdict
    if verdict is None:
        return Statement("Unverified:", "it loads, but there were no held-out rows to score it on.")
    if export.memorization is not None:
        return _describe_memorized(export, export.memorization)
    retained = export.retained_gain(export.final_attempt)
    details = tuple(_list_caveats(export, retained))
    if retained is None or export.outcome == "no_gain":
        text = "the adapter does not beat its baselines, so there is no gain to verify."
        return Statement("No gain:", text, tone="bad", details=details)
    task = export.adapter.task
    metric = verdicts.ScoreFormat.for_metric(retained.baseline.metric, task).heading
    baseline = verdicts.name_baseline(
        retained.baseline, verdict, task if retained.baseline.metric is SCORE else None
    )
    text = (
        f"the reloaded files keep {_format_share(retained)} of the adapter's gain in {metric} "
        f'over the baseline "{baseline}"'
    )
    if export.outcome == "falls_short":
        text += f". --keep asks for {export.keep:.0%}."
        return Statement("Falls short:", text, tone="bad", details=details)
    return Statement("Verified:", f"{text}.", tone="good", details=details)


def _describe_memorized(export: ExportResult, memorization: Memorization) -> Statement:
    """State how many training answers an export reproduces, and that it has no held-out gain."""
    details = (
        f"{memorization.describe()} That is why step {memorization.weights.step:,} was exported.",
        "It shows no gain on held-out rows. That is expected if it was taught facts. If it should "
        "answer new questions, it has overfitted and needs more training rows.",
        *_list_caveats(export, None),
    )
    fit = export.final_attempt.training_fit
    if fit is None or export.retained_answers is None:
        text = "the files load, but were not tested on the training answers."
        return Statement("Memorized:", text, details=details)
    text = (
        f"the reloaded files reproduce {fit.reproduced:,} of {fit.rows:,} sampled training answers."
    )
    if export.outcome == "falls_short":
        text += f" --keep asks for {export.keep:.0%} of the adapter's."
        return Statement("Falls short:", text, tone="bad", details=details)
    return Statement("Memorized:", text, details=details)


def _list_caveats(export: ExportResult, retained: RetainedGain | None) -> list[str]:
    caveats = []
    if retained and retained.share > MAX_PLAUSIBLE_SHARE:
        caveats.append("A share above 100% comes from rounding that happened to help.")
    task = export.final_attempt.reloaded.task
    if export.is_fused and task is not None:
        unfinished = sum(not sample.tuned.stopped for sample in task.questions)
        if unfinished:
            caveats.append(f"{format_count(unfinished, 'answer')} of the export did not stop.")
    if not export.has_training_record:
        caveats.append("The training rows were not recorded, so leaks cannot be ruled out.")
    if not export.is_as_trained:
        caveats.append("The base model differs from the one that the adapter was trained on.")
    return caveats


def _format_share(retained: RetainedGain) -> str:
    return "none" if retained.share <= 0 else format_percent(retained.share, 1)


def build_export_report(
    export: ExportResult, verdict: Verdict, *, with_private: bool = True
) -> Statement:
    """Describe the export's result, and the verdict of its adapter.

    Args:
        with_private: Whether to name the data file, quote from it, and list earlier attempts.
    """
    adapter = export.adapter
    rows = adapter.losses.file if with_private and adapter.losses else "the held-out set"
    report = verdicts.build_report(verdict, adapter.task, rows=rows, with_private=with_private)
    attempts = export.attempts if with_private else [export.final_attempt]
    exports = [
        (_name_attempt(export, attempt), _get_comparable_mean(attempt.reloaded, adapter, verdict))
        for attempt in attempts
        if export.is_fused
    ]
    report = report._replace(table=verdicts.build_baseline_table(verdict, adapter.task, exports))
    if not export.is_fused:
        return report
    # Fused files can be far worse than their adapter, and they are what the reader gets.
    headline = f"{report.headline}, before fusing"
    reloaded = export.final_attempt.reloaded
    result = reloaded.task_verdict if verdict.base.metric is SCORE else reloaded.loss_verdict
    if result is not None:
        headline = verdicts.format_result(result, reloaded.task, rows)
    return report._replace(headline=headline, label="Verdict before fusing:")


def _get_comparable_mean(
    evaluation: Evaluation, adapter: Evaluation, verdict: Verdict
) -> float | None:
    """Return the mean of the verdict's metric, unless it covers fewer rows than the adapter's."""
    measurement = evaluation.measure(verdict.base.metric)
    if not measurement or len(measurement) < len(adapter.measure(verdict.base.metric)):
        return None
    return measurement.mean


def _name_attempt(export: ExportResult, attempt: ExportAttempt) -> str:
    """Return an export format's name, with its size and the share of the gain that it keeps."""
    retained = export.retained_gain(attempt)
    keeps = ""
    if retained and export.outcome != "no_gain":
        keeps = f", keeps {_format_share(retained)}"
    return f"{attempt.name} ({format_bytes(attempt.size)}{keeps})"


def _suggest_better_format(attempt: ExportAttempt) -> str:
    """Say what to change when an export keeps too little of the adapter's gain."""
    if attempt.gguf is None:
        return "omit --bits, or ship the adapter alone, without --fuse"
    if attempt.gguf == GGUF_TYPES[-1]:
        return "llama.cpp does not run this model as MLX does. Update it, or ship with --fuse"
    return "give --gguf without a type, to export the smallest type that passes"


def _print_next_steps(
    console: Console, export: ExportResult, folder: str, eval_flags: list[str]
) -> None:
    """Print how to complete the model card, and how to run and upload the export."""
    if export.hub_base is None:
        blanks = f"base_model and BASE_MODEL in {folder}/README.md"
        if export.is_peft:
            blanks += f", and base_model_name_or_path in {folder}/adapter_config.json"
        print_field(console, "Fill in:", f"{blanks}, since the base is a local folder")
    if export.final_attempt.gguf:
        _print_gguf_commands(console, export, folder, eval_flags)
    elif export.is_peft:
        print_field(console, "Load:", format_peft_loading(export.training_config.model, folder))
    else:
        if export.is_fused:
            flags = ["--model", folder]
        else:
            flags = ["--model", export.training_config.model, "--adapter-path", folder]
        generate = Action.from_arguments("Try", "mlx_lm.generate", *flags, *export.example)
        print_action(console, generate)
    if export.memorization:
        print_action(console, suggest_training_on_all(export.memorization.weights))
    if is_successful(export.outcome, export.regression_outcome):
        print_action(console, Action.from_arguments("Upload", "hf", "upload", "OWNER/NAME", folder))


def format_peft_loading(base: str, folder: str) -> str:
    """Return the Python expression that loads a PEFT adapter onto its base model."""
    return f"PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained({base!r}), {folder!r})"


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
        console.print("The Modelfile omits your system prompt. Send it, or add a SYSTEM line.")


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
        **retention_to_json(export.retention),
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
        "training_fit": structs.asdict(attempt.training_fit) if attempt.training_fit else None,
        **{key: gain.share if gain else None for key, gain in gains.items()},
    }
