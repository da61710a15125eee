"""Python and MLX's CPU back end, made quick enough for hundreds of fine-tunes on Linux.

Call `speed_up_mlx` before MLX is imported. Processes that start later inherit all of it.
"""

import contextlib
import ctypes
import ctypes.util
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from tests.support.processes import add_to_python_path

_PREAMBLE = "mlx/backend/cpu/compiled_preamble.h"


def speed_up_mlx():
    if sys.platform == "linux" and "MLX_CPU_CACHE_DIR" not in os.environ:
        _use_openblas()
        if shutil.which("g++"):
            _precompile_the_kernels_header()
        else:
            os.environ["MLX_DISABLE_COMPILE"] = "1"  # MLX builds compiled kernels with g++.
        _hand_over_work_in_batches()
        _use_jemalloc()
        _collect_garbage_less_often()


def _use_openblas():
    """MLX comes with the reference BLAS, which doubles the time of a step."""
    library = ctypes.util.find_library("openblas")
    if library:
        os.environ.update(LD_PRELOAD=library, OPENBLAS_NUM_THREADS="1")
        if platform.machine() == "x86_64":  # Each CPU's own kernels round in their own way.
            os.environ.setdefault("OPENBLAS_CORETYPE", "Haswell")
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


def _hand_over_work_in_batches():
    """Otherwise each tiny operation wakes MLX's worker thread, which takes the core at once."""
    with contextlib.suppress(OSError):  # A sandbox may refuse.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _use_jemalloc():
    """MLX frees on one thread what it allocates on another, which is slow in the C library."""
    library = ctypes.util.find_library("jemalloc")
    if library:
        os.environ["LD_PRELOAD"] = f"{os.getenv('LD_PRELOAD', '')} {library}"


def _collect_garbage_less_often():
    add_to_python_path(Path(__file__).with_name("startup"))


def _precompile_the_kernels_header():
    """MLX builds each kernel with g++, which looks for a compiled header beside the source."""
    include = metadata.distribution("mlx-cpu").locate_file("mlx/include")
    cache = Path(tempfile.gettempdir(), f"mlx-{metadata.version('mlx')}-kernels-{os.getuid()}")
    compiled = cache / f"{_PREAMBLE}.gch"
    if not compiled.exists():
        compiled.parent.mkdir(parents=True, exist_ok=True)
        draft = compiled.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++17", "-O3", "-fPIC", "-w", f"-I{include}"]  # the first three are MLX's
        subprocess.run(["g++", *flags, include / _PREAMBLE, "-o", draft], check=True)
        draft.replace(compiled)
    os.environ["MLX_CPU_CACHE_DIR"] = str(cache)
