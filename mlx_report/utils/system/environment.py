"""Describe the environment of a run, identify this machine, and check for optional packages."""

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

_RECORDED_PACKAGES = tuple(
    """
    mlx-report mlx mlx-lm mlx-vlm mlx-lm-lora numpy transformers wandb swanlab tensorboardX
    """.split()
)
_VARIABLE_PREFIXES = ("MLX_", "MTL_", "METAL_", "HF_", "TOKENIZERS_", "WANDB_", "SWANLAB_", "OMP_")
# Only these have their values stored. Any other with those prefixes could hold a credential.
_HARMLESS_VARIABLES = set(
    """
    MLX_RANK MLX_WORLD_SIZE MLX_DISABLE_COMPILE MLX_ENABLE_TF32 MLX_METAL_FAST_SYNCH
    MLX_MAX_OPS_PER_BUFFER MLX_MAX_MB_PER_BUFFER MTL_CAPTURE_ENABLED MTL_DEBUG_LAYER
    METAL_DEVICE_WRAPPER_TYPE HF_HUB_OFFLINE HF_DATASETS_OFFLINE HF_HUB_DISABLE_TELEMETRY
    TOKENIZERS_PARALLELISM OMP_NUM_THREADS WANDB_MODE WANDB_PROJECT WANDB_ERROR_REPORTING
    SWANLAB_MODE
    """.split()
)


def get_machine_id() -> str | None:
    """Return a random id for this machine, or None if it cannot be stored.

    A Mac's host name changes with the network, so it cannot identify the machine. The id is created
    once, and kept in the user's state folder.
    """
    with contextlib.suppress(OSError, RuntimeError):
        state_folder = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
        link = Path(state_folder, "mlx-report", "machine")
        link.parent.mkdir(parents=True, exist_ok=True)
        # A symlink is created atomically, so processes that start together agree.
        with contextlib.suppress(FileExistsError):
            link.symlink_to(secrets.token_hex(8))
        return link.readlink().name
    return None


def is_this_machine(machine: object, host: object) -> bool:
    """Return whether a recorded machine is this one: by id, or by host name without an id."""
    local_id = get_machine_id()
    if machine and local_id:
        return machine == local_id
    return host == platform.node()


def require_package(package: str, min_version: str, purpose: str) -> None:
    """Check that an optional package is installed and recent enough, without importing it.

    Args:
        package: The name of the package.
        min_version: The oldest version that works. Only major and minor numbers are compared.
        purpose: What needs the package, for the error message.

    Raises:
        MissingPackageError: It is missing or too old. The message has the pip command to run.
    """
    if sys.modules.get(package) is None and not _is_installed(package):
        raise MissingPackageError(
            f"{purpose} needs the {package} package: pip install {package}", name=package
        )
    try:
        version = metadata.version(package)
    except metadata.PackageNotFoundError:
        return
    if _parse_major_minor(version) < _parse_major_minor(min_version):
        raise MissingPackageError(
            f"{purpose} needs {package} {min_version} or newer, but {version} is installed: pip "
            f"install --upgrade {package}",
            name=package,
        )


def _is_installed(package: str) -> bool:
    spec = util.find_spec(package)
    # W&B leaves a folder named `wandb`, which Python would take for a namespace package.
    return spec is not None and spec.origin is not None


def _parse_major_minor(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def describe_environment() -> dict[str, Any]:
    """Return what is needed to reproduce a run: command, machine, commit, versions and variables.

    Secrets in the command are not yet masked. A field that cannot be read is None.
    """
    readers: dict[str, Callable[[], Any]] = {
        "command": lambda: sys.argv,
        "directory": lambda: str(Path.cwd()),
        "host": platform.node,
        "machine": get_machine_id,
        "os": _describe_os,
        "chip": _describe_chip,
        "memory_gb": lambda: psutil.virtual_memory().total / 1e9,
        "git_commit": lambda: _run_git("rev-parse", "HEAD") or None,
        "versions": lambda: {"python": platform.python_version(), **_get_package_versions()},
        "variables": _get_masked_variables,
    }
    environment = dict.fromkeys(readers)
    for name, read in readers.items():
        with contextlib.suppress(Exception):  # psutil, for example, can fail on a new macOS.
            environment[name] = read()
    return environment


def is_metadata_safe(masker: Masker) -> bool:
    """Return whether the command line and the git remote are free of secrets.

    Only then may a tracker SDK record them, because we cannot mask them for it.
    """
    exposed = [*sys.orig_argv, *sys.argv, _run_git("config", "--get", "remote.origin.url")]
    return masker.mask_command(exposed) == exposed


def _describe_os() -> str:
    """Return the system's name, version and architecture. `platform.platform` would fork."""
    mac_version = platform.mac_ver()[0]
    if mac_version:
        return f"macOS-{mac_version}-{platform.machine()}"
    return f"{platform.system()}-{platform.release()}-{platform.machine()}"


def _describe_chip() -> str:
    if sys.platform == "darwin":
        return read_output("sysctl", "-n", "machdep.cpu.brand_string") or platform.machine()
    return platform.machine()


def _get_masked_variables() -> dict[str, str]:
    """Return the relevant environment variables, with all but the harmless values masked."""
    names = sorted(name for name in os.environ if name.startswith(_VARIABLE_PREFIXES))
    return {name: os.environ[name] if name in _HARMLESS_VARIABLES else MASK for name in names}


def _run_git(*arguments: str) -> str:
    """Return the output of a git command, or "" outside a repository or without git."""
    try:
        folders = (Path.cwd(), *Path.cwd().parents)
        in_repository = any((folder / ".git").exists() for folder in folders)
    except OSError:
        return ""
    if not in_repository:
        return ""
    # On a Mac without the developer tools, `git` would open a dialog that offers to install them.
    if sys.platform == "darwin" and not read_output("xcode-select", "-p"):
        return ""
    return read_output("git", *arguments)


@functools.cache
def _get_package_versions() -> dict[str, str]:
    versions = {}
    for package in _RECORDED_PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
