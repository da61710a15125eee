"""The HTML templates, in which every value is escaped."""

import functools
import time

import jinja2

from mlx_report.utils.formatting import (
    format_number,
    format_percent,
    human_readable_time,
    shorten_to_line,
)
from mlx_report.views import verdicts, wording


@functools.cache
def html_templates() -> jinja2.Environment:
    """Compiling them takes longer than a page."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.globals.update(wording=wording, verdicts=verdicts, shortened=shorten_to_line)
    templates.filters.update(
        number=format_number,
        percent=format_percent,
        duration=human_readable_time,
        setting=wording.setting,
        date=lambda seconds: time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds)),
    )
    return templates
