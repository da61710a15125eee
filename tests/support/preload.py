"""Imported once by the fork server, which saves each launched process several seconds."""

import gc
import sys

sys.modules["torch"] = None  # transformers would import it, and users need not have it.

import mlx_lm.lora  # noqa: E402, F401

from mlx_report.system.environment import describe_environment  # noqa: E402
from mlx_report.views.templating import html_templates  # noqa: E402

# These fill caches that the launched processes inherit.
for name in html_templates(None).list_templates(["html"]):
    html_templates(None).get_template(name)
describe_environment()
gc.freeze()
