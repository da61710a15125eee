"""The Jinja environment for the HTML page and the notebook views."""

import functools
import time

import jinja2

from mlx_report.utils.formatting import (
    format_gigabytes,
    format_number,
    format_percent,
    human_readable_time,
    shorten_to_line,
)
from mlx_report.views import verdicts, wording


@functools.cache
def get_html_environment() -> jinja2.Environment:
    """Return the Jinja environment for HTML, which escapes every value.

    It is cached, because compiling the templates takes longer than rendering a page.
    """
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.globals.update(wording=wording, verdicts=verdicts, shorten=shorten_to_line)
    templates.filters.update(
        number=format_number,
        gigabytes=format_gigabytes,
        percent=format_percent,
        duration=human_readable_time,
        setting=wording.format_setting,
        date=lambda seconds: time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds)),
    )
    return templates
