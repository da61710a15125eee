"""`make bench`, or `make bench ARGS="report train"` for some of them."""

import contextlib
import importlib
import os
import platform
import sys
import tempfile

from tests.support.processes import ROOT

DEFAULT = ["report", "train", "startup", "meter", "flat", "reading", "memory", "check"]
DEFAULT += ["validation", "ship", "first_step"]
SLOW = [
    "findings",
    "launcher",
    "crashes",
    "shuffled_labels",
    "device",
    "scaling",
    "style",
    "suspects",
    "sweep",
    "fit",
]

if __name__ == "__main__":
    os.environ.update(WANDB_MODE="offline", SWANLAB_MODE="offline", WANDB_ERROR_REPORTING="false")
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", GRADIO_ANALYTICS_ENABLED="False")
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    sys.path.insert(0, str(ROOT))
    names = sys.argv[1:] or DEFAULT
    unknown = set(names) - {*DEFAULT, *SLOW}
    if unknown:
        sys.exit(f"no benchmark is named {unknown.pop()}; choose from {', '.join(DEFAULT + SLOW)}")
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    for name in names:
        module = importlib.import_module(f"benchmarks.{name}")
        print(f"\n## {module.__doc__.splitlines()[0]}", flush=True)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            module.main()
