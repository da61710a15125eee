"""The README of a shipped folder. It has no path, host, prompt or row of data."""

import re
from pathlib import Path
from typing import Any

import jinja2

from ..analysis import paired
from ..analysis.shipment import Shipment
from ..core.config import flat_config
from ..core.formatting import number, printable
from ..loop.loss_picture import loss_picture
from . import shipment as words
from . import verdicts
from .wording import setting

CHART = "loss.png"

_SETTINGS = tuple(
    """
    fine_tune_type num_layers lora_parameters iters batch_size grad_accumulation_steps learning_rate
    lr_schedule optimizer optimizer_config max_seq_length mask_prompt seed
    """.split()
)


def write(shipment: Shipment, title: str, folder: Path) -> str:
    """Leave the chart in the folder, and return the card's text."""
    picture = None
    if shipment.run is not None:
        history = shipment.run.journals.history()
        curves = {
            "training loss": history.loss("train"),
            "validation loss": history.loss("validation"),
        }
        if picture := loss_picture(curves, ("shipped", shipment.step) if shipment.step else None):
            (folder / CHART).write_bytes(picture)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters.update(text=_as_text, number=number, interval=verdicts.interval_words)
    scored = {"Base model": shipment.base, "With the adapter": shipment.adapter}
    scored |= {"These files": shipment.form.losses} if shipment.is_fused else {}
    evaluated, task = shipment.evaluation, None
    if evaluated and evaluated.task and evaluated.by_task:
        task = verdicts.on_task("", evaluated.by_task, evaluated.task)
    return templates.get_template("model_card.md").render(
        shipment=shipment,
        title=title,
        chart=picture and CHART,
        statement=words.statement(shipment),
        scored=scored if shipment.base else {},
        mean=paired.mean_of,
        task=task,
        drift=evaluated and evaluated.figures().get("eval/drift"),
        settings=_settings(shipment.settings),
    )


def _settings(settings: dict[str, Any]) -> dict[str, str]:
    unused = {"lora_parameters"} if settings.get("fine_tune_type") == "full" else set()
    unused |= {"learning_rate"} if settings.get("lr_schedule") else set()
    chosen = flat_config({name: settings.get(name) for name in _SETTINGS if name not in unused})
    return {name: setting(value) for name, value in chosen.items() if value not in (None, {})}


def _as_text(value: object) -> str:
    """Markdown that shows the value and does nothing else. Character references are inert."""
    marks = r"[\\`*\[\]<>&|#$~!@{}]|(?<!\w)_|_(?!\w)|:(?=\S)|(?<=www)\."
    return re.sub(marks, lambda mark: f"&#{ord(mark[0])};", printable(value))
