"""The model card (README) of an export. It contains no local path, host, prompt or data row."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

import jinja2

from mlx_report.analysis.exports import ExportResult
from mlx_report.export.gguf import gguf_file_name
from mlx_report.export.modelfile import MODELFILE
from mlx_report.loop.progress.loss_chart import render_loss_chart
from mlx_report.utils.config import flatten_config
from mlx_report.utils.formatting import escape_unprintable, format_number
from mlx_report.utils.metrics import DRIFT
from mlx_report.utils.training_config import Role, TrainingConfig, filter_public_settings
from mlx_report.views.export_result import build_export_report, describe_export, format_peft_loading
from mlx_report.views.retention import describe_retention, quote_general_example
from mlx_report.views.wording import format_setting

_CHART_FILE = "loss.png"
_MARKDOWN_SYNTAX = r"[\\`*\[\]<>&|#$~!@{}]|(?<!\w)_|_(?!\w)|:(?=\S)|(?<=www)\."


def write_model_card(export: ExportResult, title: str, folder: Path) -> str:
    """Write the loss chart into the folder, and return the model card as Markdown."""
    chart_file = _write_loss_chart(export, folder)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters.update(escape_markdown=_escape_markdown, number=format_number)
    verdict = export.verdict
    return templates.get_template("model_card.md").render(
        export=export,
        title=title,
        chart=chart_file,
        statement=describe_export(export),
        report=verdict and build_export_report(export, verdict, with_private=False),
        retention=describe_retention(export.retention, export.training_config, with_private=False),
        general_example=quote_general_example(export.adapter),
        scorer=_get_public_scorer_name(export),
        commands=_build_usage_commands(export),
        drift=export.adapter.metric_means().get(DRIFT),
        settings=_format_public_settings(export.training_config),
    )


def _write_loss_chart(export: ExportResult, folder: Path) -> str | None:
    """Write the run's loss chart and return its file name, or None if there is no curve."""
    if export.run is None:
        return None
    history = export.run.journals.history()
    curves = {"training loss": history.loss("train"), "validation loss": history.loss("validation")}
    step = export.adapter.step
    image = render_loss_chart(curves, ("shipped", step) if step else None)
    if not image:
        return None
    (folder / _CHART_FILE).write_bytes(image)
    return _CHART_FILE


def _get_public_scorer_name(export: ExportResult) -> str | None:
    task = export.adapter.task
    if task is None:
        return None
    return task.scorer if task.has_built_in_scorer else "the author's own scorer"


def _build_usage_commands(export: ExportResult) -> dict[str, str]:
    """Build the commands that load the model, serve it, and query the server.

    Words in capitals are placeholders for the reader to fill in.
    """
    if export.is_peft:
        return {"load": format_peft_loading(export.hub_base or "BASE_MODEL", "FOLDER")}
    usage = export.usage
    prompt = "PROMPT"
    if usage.is_text and usage.answer_after:
        prompt += usage.answer_after
    system_prompt = "SYSTEM_PROMPT" if usage.has_system_prompt else None
    gguf_type = export.final_attempt.gguf
    if gguf_type:
        load = ["ollama", "create", "NAME", "-f", f"FOLDER/{MODELFILE}"]
        serve = ["llama-server", "--jinja", "-m", f"FOLDER/{gguf_file_name(gguf_type)}"]
    else:
        if export.is_fused:
            model_flags = ["--model", "FOLDER"]
        else:
            model_flags = ["--model", export.hub_base or "BASE_MODEL", "--adapter-path", "FOLDER"]
        load = ["mlx_lm.generate", *model_flags, *usage.flags(prompt, system_prompt)]
        serve = ["mlx_lm.server", *model_flags]
    query = _build_curl_command(export, prompt, system_prompt)
    commands = {"load": load, "serve": serve, "query": query}
    return {name: escape_unprintable(shlex.join(command)) for name, command in commands.items()}


def _build_curl_command(export: ExportResult, prompt: str, system_prompt: str | None) -> list[str]:
    """Build a request for an OpenAI-compatible server, in the format that the model learned."""
    usage = export.usage
    # Under any other model name, the server would load the base without the adapter.
    request: dict[str, Any] = {"model": "default_model", "temperature": 0}
    if usage.is_text:
        route = "completions"
        request["prompt"] = prompt
    else:
        route = "chat/completions"
        messages = [{"role": "user", "content": prompt}]
        if system_prompt:
            messages.insert(0, {"role": "system", "content": system_prompt})
        request["messages"] = messages
        if usage.template_options:
            request["chat_template_kwargs"] = usage.template_options
    if usage.extra_stops:
        request["stop"] = usage.extra_stops
    return ["curl", f"http://localhost:8080/v1/{route}", "--json", json.dumps(request)]


def _format_public_settings(config: TrainingConfig) -> dict[str, str]:
    """Format the training settings that are safe to publish and that had an effect."""
    settings = dict(config.values_with_role(Role.PUBLIC))
    if config.fine_tune_type == "full":
        settings.pop("lora_parameters", None)
    if config.lr_schedule:
        settings.pop("learning_rate", None)
    return {
        name: format_setting(value)
        for name, value in flatten_config(filter_public_settings(settings)).items()
        if value is not None
    }


def _escape_markdown(value: object) -> str:
    """Replace Markdown syntax with HTML character references, which render as plain text."""
    return re.sub(_MARKDOWN_SYNTAX, lambda match: f"&#{ord(match[0])};", escape_unprintable(value))
