"""The README of a shipped folder. It has no path, host, prompt or row of data."""

import re
from pathlib import Path

import jinja2
from msgspec.structs import replace

from ..core.config import flat_config
from ..core.formatting import number, printable
from ..core.metrics import DRIFT, NLL, TOKEN_ACCURACY
from ..core.publishing import public_part
from ..core.recipe import Recipe
from ..core.settings import Role
from ..judge.shipment import Shipment
from ..loop.loss_picture import loss_picture
from ..store.results import Task
from . import shipment as words
from . import verdicts
from .wording import setting

CHART = "loss.png"


def write(shipment: Shipment, title: str, folder: Path) -> str:
    """Leave the chart in the folder, and return the card's text."""
    picture, step = None, shipment.adapter.step
    if shipment.run is not None:
        history = shipment.run.journals.history()
        curves = {
            "training loss": history.loss("train"),
            "validation loss": history.loss("validation"),
        }
        if picture := loss_picture(curves, ("shipped", step) if step else None):
            (folder / CHART).write_bytes(picture)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters.update(text=_as_text, number=number, interval=verdicts.interval_words)
    evaluated, task = shipment.adapter, None
    scored = {"With the adapter": evaluated}
    if shipment.is_fused:
        scored["These files"] = shipment.files.reloaded
    if evaluated.task and evaluated.by_task:
        task = verdicts.on_task("", evaluated.by_task, _without_file_names(evaluated.task))
    return templates.get_template("model_card.md").render(
        shipment=shipment,
        title=title,
        chart=picture and CHART,
        statement=words.statement(shipment),
        scored=scored if shipment.verdict else {},
        loss=NLL,
        accuracy=TOKEN_ACCURACY,
        task=task,
        drift=evaluated.figures().get(DRIFT),
        settings=_settings(shipment.recipe),
    )


def _without_file_names(task: Task) -> Task:
    return task if task.has_our_scorer else replace(task, scorer="the author's own scorer")


def _settings(recipe: Recipe) -> dict[str, str]:
    unused = {"lora_parameters"} if recipe.fine_tune_type == "full" else set()
    unused |= {"learning_rate"} if recipe.lr_schedule else set()
    chosen = {
        name: value for name, value in recipe.given(Role.PUBLIC).items() if name not in unused
    }
    return {
        name: setting(value)
        for name, value in flat_config(public_part(chosen)).items()
        if value is not None
    }


def _as_text(value: object) -> str:
    """Markdown that shows the value and does nothing else. Character references are inert."""
    marks = r"[\\`*\[\]<>&|#$~!@{}]|(?<!\w)_|_(?!\w)|:(?=\S)|(?<=www)\."
    return re.sub(marks, lambda mark: f"&#{ord(mark[0])};", printable(value))
