"""The HTML templates, in which every value is escaped."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jinja2

from ..core.formatting import human_readable_time, number
from . import verdicts, wording


@functools.lru_cache(maxsize=2)
def html_templates(finalize: Callable[[Any], Any] | None) -> jinja2.Environment:
    """`finalize` gets each value before it is written. Compiling them takes longer than a page."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=finalize,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.globals.update(wording=wording, verdicts=verdicts)
    templates.filters.update(
        number=number,
        duration=human_readable_time,
        setting=wording.setting,
        date=lambda seconds: time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds)),
    )
    return templates
