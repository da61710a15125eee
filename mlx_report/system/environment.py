"""What it would take to run this again: command, versions, machine and code."""

import contextlib
import functools
import os
import platform
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from mlx_report.system.machine import machine_id
from mlx_report.system.secrets import MASK, Masker
from mlx_report.system.subprocesses import output_of

_PACKAGES = tuple(
    """
    mlx-report mlx mlx-lm mlx-vlm mlx-lm-lora numpy transformers wandb swanlab tensorboardX
    """.split()
)
_PREFIXES = ("MLX_", "MTL_", "METAL_", "HF_", "TOKENIZERS_", "WANDB_", "SWANLAB_", "OMP_")
# Only these have their values stored. Any other of those prefixes could hold a credential.
_HARMLESS = set(
    """
    MLX_RANK MLX_WORLD_SIZE MLX_DISABLE_COMPILE MLX_ENABLE_TF32 MLX_METAL_FAST_SYNCH
    MLX_MAX_OPS_PER_BUFFER MLX_MAX_MB_PER_BUFFER MTL_CAPTURE_ENABLED MTL_DEBUG_LAYER
    METAL_DEVICE_WRAPPER_TYPE HF_HUB_OFFLINE HF_DATASETS_OFFLINE HF_HUB_DISABLE_TELEMETRY
    TOKENIZERS_PARALLELISM OMP_NUM_THREADS WANDB_MODE WANDB_PROJECT WANDB_ERROR_REPORTING
    SWANLAB_MODE
    """.split()
)


def describe_environment() -> dict[str, Any]:
    """Plain values, with the command not yet masked. A field that cannot be read is None."""
    fields: dict[str, Callable[[], Any]] = {
        "command": lambda: sys.argv,
        "directory": lambda: str(Path.cwd()),
        "host": platform.node,
        "machine": machine_id,
        "os": _system,
        "chip": _chip,
        "memory_gb": lambda: psutil.virtual_memory().total / 1e9,
        "git_commit": lambda: _git("rev-parse", "HEAD") or None,
        "versions": lambda: {"python": platform.python_version(), **_versions()},
        "variables": _variables,
    }
    environment = dict.fromkeys(fields)
    for name, read in fields.items():
        with contextlib.suppress(Exception):  # psutil, for one, now and then fails on a new macOS.
            environment[name] = read()
    return environment


def metadata_is_safe(masker: Masker) -> bool:
    """Whether an SDK may record the command line and git remote, which we cannot mask for it."""
    exposed = [*sys.orig_argv, *sys.argv, _git("config", "--get", "remote.origin.url")]
    return masker.command(exposed) == exposed


def _system() -> str:
    """`platform.platform` would fork, to ask other programs."""
    mac = platform.mac_ver()[0]
    system = f"macOS-{mac}" if mac else f"{platform.system()}-{platform.release()}"
    return f"{system}-{platform.machine()}"


def _chip() -> str:
    chip = output_of("sysctl", "-n", "machdep.cpu.brand_string") if sys.platform == "darwin" else ""
    return chip or platform.machine()


def _variables() -> dict[str, str]:
    names = sorted(name for name in os.environ if name.startswith(_PREFIXES))
    return {name: os.environ[name] if name in _HARMLESS else MASK for name in names}


def _git(*arguments: str) -> str:
    """On a Mac without the developer tools, `git` would open a dialog that offers them."""
    try:
        in_repository = any((each / ".git").exists() for each in (Path.cwd(), *Path.cwd().parents))
    except OSError:
        return ""
    if not in_repository or (sys.platform == "darwin" and not output_of("xcode-select", "-p")):
        return ""
    return output_of("git", *arguments)


@functools.cache
def _versions() -> dict[str, str]:
    versions = {}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
