"""Imported once by the fork server, which saves each launched process several seconds."""

import gc
import importlib
import pkgutil
import sys

sys.modules["torch"] = None  # transformers would import it, and users need not have it.

import mlx_report  # noqa: E402
from mlx_report.utils.system.environment import describe_environment  # noqa: E402
from mlx_report.views.page import get_plotly_script  # noqa: E402
from mlx_report.views.templating import get_html_environment  # noqa: E402

for name in ("mlx_lm.lora", "mlx_lm.models.llama", "numpy.ma"):
    importlib.import_module(name)
for module in pkgutil.walk_packages(mlx_report.__path__, "mlx_report."):
    is_optional = ".mlx_vlm." in module.name or ".mlx_lm_lora." in module.name
    if not is_optional and not module.name.endswith("__main__"):
        importlib.import_module(module.name)

# These fill caches that the launched processes inherit.
for name in get_html_environment().list_templates(["html"]):
    get_html_environment().get_template(name)
describe_environment()
get_plotly_script()
gc.freeze()
