"""The README of a shipped folder. It has no path, host, prompt or row of data."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

import jinja2

from mlx_report.analysis.exports import ExportResult
from mlx_report.export.gguf import gguf_file_name
from mlx_report.export.modelfile import MODELFILE
from mlx_report.loop.loss_chart import render_loss_chart
from mlx_report.utils.config import flatten_config
from mlx_report.utils.formatting import escape_unprintable, format_number
from mlx_report.utils.metrics import DRIFT
from mlx_report.utils.training_config import Role, TrainingConfig, filter_public_settings
from mlx_report.views import export_result as words
from mlx_report.views.wording import setting

CHART = "loss.png"


def write_model_card(shipment: ExportResult, title: str, folder: Path) -> str:
    """Leave the chart in the folder, and return the card's text."""
    picture, step = None, shipment.adapter.step
    if shipment.run is not None:
        history = shipment.run.journals.history()
        curves = {
            "training loss": history.loss("train"),
            "validation loss": history.loss("validation"),
        }
        if picture := render_loss_chart(curves, ("shipped", step) if step else None):
            (folder / CHART).write_bytes(picture)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters.update(text=_as_text, number=format_number)
    task = shipment.adapter.task
    return templates.get_template("model_card.md").render(
        shipment=shipment,
        title=title,
        chart=picture and CHART,
        statement=words.statement(shipment, with_private=False),
        scores=words.score_table(shipment, [shipment.final_attempt]),
        scorer=task and (task.scorer if task.has_built_in_scorer else "the author's own scorer"),
        commands=commands(shipment),
        drift=shipment.adapter.metric_means().get(DRIFT),
        settings=_settings(shipment.training_config),
    )


def commands(shipment: ExportResult) -> list[str]:
    """Those that load it, serve it, and ask the server. Capitals stand for what the reader has."""
    usage = shipment.usage
    model = ["--model", "FOLDER"]
    if not shipment.is_fused:
        model = ["--model", shipment.hub_base or "BASE_MODEL", "--adapter-path", "FOLDER"]
    prompt = f"PROMPT{usage.answer_after or ''}" if usage.is_text else "PROMPT"
    system = "SYSTEM_PROMPT" if usage.has_system_prompt else None
    # Under any other name, the server would load the base without the adapter.
    request: dict[str, Any] = {"model": "default_model", "temperature": 0}
    if usage.is_text:
        route, request["prompt"] = "completions", prompt
    else:
        turns = {"system": system, "user": prompt}
        route = "chat/completions"
        request["messages"] = [{"role": k, "content": text} for k, text in turns.items() if text]
        request |= (
            {"chat_template_kwargs": usage.template_options} if usage.template_options else {}
        )
    request |= {"stop": usage.extra_stops} if usage.extra_stops else {}
    ask = ["curl", f"http://localhost:8080/v1/{route}", "--json", json.dumps(request)]
    generate = ["mlx_lm.generate", *model, *usage.flags(prompt, system)]
    serve = ["mlx_lm.server", *model]
    if kind := shipment.final_attempt.gguf:
        generate = ["ollama", "create", "NAME", "-f", f"FOLDER/{MODELFILE}"]
        serve = ["llama-server", "--jinja", "-m", f"FOLDER/{gguf_file_name(kind)}"]
    return [escape_unprintable(shlex.join(each)) for each in (generate, serve, ask)]


def _settings(training_config: TrainingConfig) -> dict[str, str]:
    unused = {"lora_parameters"} if training_config.fine_tune_type == "full" else set()
    unused |= {"learning_rate"} if training_config.lr_schedule else set()
    chosen = {
        name: value
        for name, value in training_config.values_with_role(Role.PUBLIC).items()
        if name not in unused
    }
    return {
        name: setting(value)
        for name, value in flatten_config(filter_public_settings(chosen)).items()
        if value is not None
    }


def _as_text(value: object) -> str:
    """Markdown that shows the value and does nothing else. Character references are inert."""
    marks = r"[\\`*\[\]<>&|#$~!@{}]|(?<!\w)_|_(?!\w)|:(?=\S)|(?<=www)\."
    return re.sub(marks, lambda mark: f"&#{ord(mark[0])};", escape_unprintable(value))
