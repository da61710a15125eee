"""What it would take to run this again: command, versions, machine and code.

Optional packages, checked without the cost of importing them.

Knowing this machine again. A Mac's host name changes with the network, so it gets an id.
"""

import contextlib
import functools
import os
import platform
import re
import secrets
import sys
from collections.abc import Callable
from importlib import metadata, util
from pathlib import Path
from typing import Any

import psutil

from mlx_report.utils.messages import MissingPackageError
from mlx_report.utils.system.secrets import MASK, Masker
from mlx_report.utils.system.subprocesses import read_output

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


def get_machine_id() -> str | None:
    """Drawn once and kept in the user's state folder. None if that cannot be written."""
    with contextlib.suppress(OSError, RuntimeError):
        state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
        link = Path(state, "mlx-report", "machine")
        link.parent.mkdir(parents=True, exist_ok=True)
        # A link appears whole or not at all, so processes that start together agree.
        with contextlib.suppress(FileExistsError):
            link.symlink_to(secrets.token_hex(8))
        return link.readlink().name
    return None


def is_this_machine(machine: object, host: object) -> bool:
    """By its id, or by its host name where either side has none."""
    own = get_machine_id()
    return machine == own if machine and own else host == platform.node()


def require_package(package: str, least: str, purpose: str) -> None:
    """Raises MissingPackage, with the command that helps, if it is absent or older than `least`."""
    if sys.modules.get(package) is None and not _is_installed(package):
        raise MissingPackageError(
            f"{purpose} needs the {package} package: pip install {package}", name=package
        )
    with contextlib.suppress(metadata.PackageNotFoundError):
        if _numbers(found := metadata.version(package)) < _numbers(least):
            raise MissingPackageError(
                f"{purpose} needs {package} {least} or newer, and this is {found}: "
                f"pip install --upgrade {package}",
                name=package,
            )


def _is_installed(package: str) -> bool:
    spec = util.find_spec(package)
    # W&B leaves a folder named `wandb`, which Python would take for a namespace package.
    return spec is not None and spec.origin is not None


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def describe_environment() -> dict[str, Any]:
    """Plain values, with the command not yet masked. A field that cannot be read is None."""
    fields: dict[str, Callable[[], Any]] = {
        "command": lambda: sys.argv,
        "directory": lambda: str(Path.cwd()),
        "host": platform.node,
        "machine": get_machine_id,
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


def is_metadata_safe(masker: Masker) -> bool:
    """Whether an SDK may record the command line and git remote, which we cannot mask for it."""
    exposed = [*sys.orig_argv, *sys.argv, _git("config", "--get", "remote.origin.url")]
    return masker.mask_command(exposed) == exposed


def _system() -> str:
    """`platform.platform` would fork, to ask other programs."""
    mac = platform.mac_ver()[0]
    system = f"macOS-{mac}" if mac else f"{platform.system()}-{platform.release()}"
    return f"{system}-{platform.machine()}"


def _chip() -> str:
    chip = (
        read_output("sysctl", "-n", "machdep.cpu.brand_string") if sys.platform == "darwin" else ""
    )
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
    if not in_repository or (sys.platform == "darwin" and not read_output("xcode-select", "-p")):
        return ""
    return read_output("git", *arguments)


@functools.cache
def _versions() -> dict[str, str]:
    versions = {}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
