"""`ship`: what was written, and whether it can be trusted."""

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
from mlx_report.utils.metrics import ANSWER_LOSS, NLL, PREFERRED, SCORE
from mlx_report.views import verdicts
from mlx_report.views.as_json import verdict_to_json
from mlx_report.views.terminal import console, print_action, print_statement, print_unbroken, table
from mlx_report.views.wording import Statement


def statement(shipment: ExportResult, *, with_private: bool = True) -> Statement:
    """It names nothing of this machine and, unless `with_private`, nothing of the data."""
    verdict, kept = shipment.verdict, shipment.retained_gain(shipment.final_attempt)
    if verdict is None:
        return Statement("Unverified:", "it loads, but there were no held-out rows to score it on.")
    details = verdicts.remarks(
        verdict, shipment.final_attempt.reloaded.task, with_private=with_private
    )
    details += _caveats(shipment, kept)
    if kept is None or shipment.outcome == "no_gain":
        return Statement(
            "No gain:", f"{verdicts.describe_verdict(verdict)}.", "bad", tuple(details)
        )
    over = verdicts.name_of(kept.baseline, verdict, shipment.adapter.task)
    gain = f"the adapter's gain in {kept.baseline.metric.heading} over {over}"
    words = f"reloaded, it keeps {_share(kept)} of {gain}"
    details.insert(0, f"The adapter is {verdicts.describe_verdict(verdict)}.")
    if shipment.outcome == "falls_short":
        return Statement(
            "Falls short:", f"{words}, not {shipment.keep:.0%}.", "bad", tuple(details)
        )
    return Statement("Verified:", f"{words}.", "good", tuple(details))


def _caveats(shipment: ExportResult, kept: RetainedGain | None) -> list[str]:
    said = []
    if kept and kept.share > MAX_PLAUSIBLE_SHARE:
        said.append("More than all of it means that rounding moved it, by luck for the better.")
    if shipment.verdict and shipment.verdict.rests_on_loss:
        said.append("That rests on loss alone.")
    if not shipment.has_training_record:
        said.append("No record shows that these rows were held out when it was trained.")
    if not shipment.is_as_trained:
        said.append("The base model is not quite the one that the adapter was trained on.")
    return said


def score_table(
    shipment: ExportResult, tried: list[ExportAttempt]
) -> tuple[list[str], list[list[str]]]:
    """The headings and the rows: forms that were tried, the adapter, and its controls."""
    adapter, verdict = shipment.adapter, shipment.verdict
    metrics = verdicts.table_metrics(adapter) or [ANSWER_LOSS]

    def figures(evaluation: Evaluation) -> list[str]:
        """One of fewer rows than the adapter's would not compare with it."""
        pairs = ((evaluation.measure(each), adapter.measure(each)) for each in metrics)
        return [
            format_number(own.mean if own and len(own) >= len(whole) else None)
            for own, whole in pairs
        ]

    rows = [
        [_with_its_size(shipment, each), *figures(each.reloaded), ""]
        for each in tried
        if shipment.is_fused
    ]
    rows.append(["the adapter", *figures(adapter if shipment.is_fused else tried[-1].reloaded), ""])
    rows += verdicts.control_rows(adapter, verdict, metrics) if verdict else []
    return ["", *(metric.heading for metric in metrics), "the adapter is"], rows


def _with_its_size(shipment: ExportResult, packaging: ExportAttempt) -> str:
    kept = shipment.retained_gain(packaging)
    keeps = f", keeps {_share(kept)}" if kept else ""
    return f"{packaging.name} ({format_bytes(packaging.size)}{keeps})"


def show_shipment(shipment: ExportResult, folder: str, eval_flags: list[str]) -> None:
    out, files = console(), shipment.final_attempt
    if verdict := shipment.verdict:
        task, (headers, rows) = shipment.adapter.task, score_table(shipment, shipment.attempts)
        scored = f", scored by {task.scorer}" if task else ""
        out.print(f"On {format_count(verdict.base.examples, 'held-out row')}{scored}:")
        out.print(table(headers, rows, range(1, len(headers) - 1)), "")
    if shipment.is_written:
        print_unbroken(out, "Wrote:", f"{folder}, {files.name}, {format_bytes(files.size)}")
    else:
        print_unbroken(
            out, "Not written:", f"{folder} keeps its earlier shipment, which came out better"
        )
    print_statement(out, statement(shipment))
    if shipment.has_lost_vision:
        out.print("The base model also sees images. This one has only its language model.")
    if shipment.outcome == "falls_short":
        print_unbroken(out, "Next:", _if_it_falls_short(files))
    elif shipment.is_written:
        _print_next_steps(out, shipment, folder, eval_flags)


def _if_it_falls_short(files: ExportAttempt) -> str:
    if files.gguf is None:
        return "leave out --bits, or ship the adapter alone, without --fuse"
    if files.gguf == GGUF_TYPES[-1]:
        return "llama.cpp does not run this model as MLX does. Update it, or ship with --fuse"
    return "leave out the type after --gguf, and the smallest that passes is taken"


def _print_how_to_serve(
    out: Console, shipment: ExportResult, folder: str, eval_flags: list[str]
) -> None:
    file = Path(folder, gguf_file_name(shipment.final_attempt.gguf or ""))
    test = ["mlx_report", "eval", shipment.source, *eval_flags, "--endpoint"]
    can_be_tested = shipment.adapter.task is not None
    actions = [Action.from_arguments("Serve", "llama-server", "--jinja", "-m", file)]
    actions += [Action.from_arguments("Test", *test, "http://localhost:8080")] * can_be_tested
    if shipment.no_modelfile_reason is None:
        name = re.sub(r"[^a-z0-9]+", "-", Path(folder).resolve().name.lower()).strip("-") or "model"
        actions.append(
            Action.from_arguments(
                "Or in Ollama", "ollama", "create", name, "-f", Path(folder, MODELFILE)
            )
        )
        actions += [
            Action.from_arguments("Test", *test, "http://localhost:11434", "--served-model", name)
        ] * can_be_tested
    for action in actions:
        print_action(out, action)
    if shipment.no_modelfile_reason:
        out.print(f"There is no Modelfile for Ollama, since {shipment.no_modelfile_reason}.")
    elif shipment.usage.has_system_prompt:
        out.print("The Modelfile leaves out your system prompt. Send it, or add a SYSTEM line.")


def _print_next_steps(
    out: Console, shipment: ExportResult, folder: str, eval_flags: list[str]
) -> None:
    if shipment.hub_base is None:
        blanks = f"base_model and BASE_MODEL in {folder}/README.md"
        print_unbroken(out, "Fill in:", f"{blanks}, since the base is a local folder")
    model = (
        [folder]
        if shipment.is_fused
        else [shipment.training_config.model, "--adapter-path", folder]
    )
    if shipment.final_attempt.gguf:
        _print_how_to_serve(out, shipment, folder, eval_flags)
    else:
        print_action(
            out,
            Action.from_arguments("Try", "mlx_lm.generate", "--model", *model, *shipment.example),
        )
    if shipment.outcome in ("verified", "unverified"):
        print_action(out, Action.from_arguments("Upload", "hf", "upload", "OWNER/NAME", folder))


def as_json(shipment: ExportResult, folder: str) -> dict[str, Any]:
    tried = [_one_try(shipment, each) for each in shipment.attempts]
    adapter, verdict = shipment.adapter, verdict_to_json(shipment.verdict) or {}
    return {
        "path": folder if shipment.is_written else None,
        "outcome": shipment.outcome,
        **tried[-1],
        "modelfile": bool(shipment.final_attempt.gguf) and shipment.no_modelfile_reason is None,
        "step": adapter.step,
        "scorer": adapter.task and adapter.task.scorer,
        "adapter_score": adapter.metric_means().get(SCORE),
        "verdict": verdict or None,
        "base_nll": adapter.measure(NLL, "base").mean if adapter.losses else None,
        "adapter_nll": adapter.metric_means().get(NLL),
        "interval": adapter.nll_interval,
        "examples": verdict.get("examples", 0),
        "leaked": verdict.get("leaked"),
        "tried": tried,
    }


def _one_try(shipment: ExportResult, packaging: ExportAttempt) -> dict[str, Any]:
    figures = packaging.reloaded.metric_means()
    shares = {
        "gain_kept": shipment.retained_gain(packaging),
        "score_kept": shipment.retained_task_gain(packaging),
        "loss_kept": shipment.retained_loss_gain(packaging),
    }
    return {
        "bits": packaging.bits,
        "gguf": packaging.gguf,
        "bytes": packaging.size,
        "score": figures.get(SCORE),
        "preferred": figures.get(PREFERRED),
        "answer_loss": figures.get(ANSWER_LOSS),
        "nll": figures.get(NLL),
        **{name: kept and kept.share for name, kept in shares.items()},
    }


def _share(kept: RetainedGain | None) -> str:
    if kept is None:
        return "-"
    return "none" if kept.share <= 0 else format_percent(kept.share, 1)
