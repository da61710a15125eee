"""The file names in run and adapter folders, and a run's header (`run.json`)."""

import re
import secrets
import time
from pathlib import Path
from typing import Any

import msgspec

from mlx_report.runs.base_model import BaseFingerprint
from mlx_report.utils.messages import UsageError
from mlx_report.utils.metrics import MonitoredMetric
from mlx_report.utils.text_files import decode_text

FORMAT_VERSION = 1
RUNS_DIR = "runs"
HEADER_FILE = "run.json"
LABELS_FILE = "labels.json"
TRAINED_ROWS_FILE = "trained-rows.npz"
MEDIA_DIR = "media"
SCORES_DIR = "scores"
BEST_DIR = "best"
STARTING_WEIGHTS_FILE = "start.safetensors"
ROLLED_BACK_INFIX = "-rolled-back-"  # between the name of a folder of best weights and their step
CHECKPOINTS_DIR = "checkpoints"
WEIGHTS_FILE = "adapters.safetensors"
ADAPTER_CONFIG_FILE = "adapter_config.json"
MODEL_CONFIG_FILE = "config.json"
# A fused model's training config. With an `adapter_config.json`, it would be taken for an adapter.
TRAINING_CONFIG_FILE = "fine_tune.json"
REPORT_FILE = "report.html"
REPORT_STAMP_FILE = "report.js"  # It tells an open tab when the report was last written.
SUSPECTS_FILE = "suspects.json"
MODEL_CARD_FILE = "README.md"


class Header(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A run's `run.json`. docs/run-format.md describes the fields."""

    format: int
    id: str
    name: str
    project: str | None
    started: float
    world_size: int
    config: dict[str, Any]
    environment: dict[str, Any]
    resumed: float | None = None
    objective: MonitoredMetric | None = None
    best_path: str | None = None
    launcher: str | None = None
    model_fingerprint: str | None = None
    base: BaseFingerprint | None = None
    tags: list[str] = []
    group: str | None = None
    job_type: str | None = None
    entity: str | None = None
    note: str | None = None

    @property
    def has_times(self) -> bool:
        """Whether report times are real. An imported console log has only the import's time."""
        return bool(self.environment.get("has_times", "imported_from" not in self.environment))


def format_weights_filename(step: int) -> str:
    """Return the file name that mlx-lm gives the intermediate checkpoint of a step."""
    return f"{step:07}_{WEIGHTS_FILE}"


def parse_weights_step(path: Path) -> int | None:
    """Return the step in the name of an intermediate checkpoint, or None for any other file."""
    number, _, rest = path.name.partition("_")
    return int(number) if number.isdecimal() and rest == WEIGHTS_FILE else None


def get_journal_path(run: Path, rank: int) -> Path:
    """Return the path of one rank's journal in a run's folder."""
    return run / f"journal-{rank}.jsonl"


def list_journal_ranks(run: Path) -> list[int]:
    """List the ranks that have a journal in a run's folder, in order."""
    matches = (re.fullmatch(r"journal-(0|[1-9]\d*)\.jsonl", path.name) for path in run.iterdir())
    return sorted(int(match[1]) for match in matches if match)


def create_header(
    name: str,
    project: str | None,
    config: dict[str, Any],
    environment: dict[str, Any],
    world_size: int = 1,
) -> Header:
    """Create the header of a run that starts now, with a new id."""
    seconds, microseconds = divmod(time.time_ns() // 1000, 10**6)
    # In UTC, so that ids still sort by start time after a flight or a change of the clocks.
    timestamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(seconds))
    return Header(
        format=FORMAT_VERSION,
        id=f"{timestamp}-{microseconds:06}{secrets.token_hex(2)}",
        name=name,
        project=project,
        started=seconds + microseconds / 1e6,
        world_size=world_size,
        config=config,
        environment=environment,
    )


def read_header(run: Path) -> Header:
    """Read a run's `run.json`.

    Raises:
        UsageError: It is missing, damaged or of a newer format.
    """
    path = run / HEADER_FILE
    try:
        header = msgspec.json.decode(decode_text(path.read_bytes()))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise UsageError(f"{path} is damaged: {error}") from error
    if not isinstance(header, dict) or not isinstance(header.get("format"), int):
        raise UsageError(f"{path} is damaged: it has no format version")
    if header["format"] > FORMAT_VERSION:
        raise UsageError(
            f"{run} has run format {header['format']}, newer than the format {FORMAT_VERSION} "
            "that this version reads. Upgrade mlx-report"
        )
    try:
        return msgspec.convert({"project": None} | header, Header)
    except msgspec.ValidationError as error:
        raise UsageError(f"{path} is damaged: {error}") from error


def is_export_folder(folder: Path) -> bool:
    """Return whether `ship` wrote this folder, judging by the marker in its model card."""
    card = folder / MODEL_CARD_FILE
    return card.is_file() and b"<!-- mlx-report ship " in card.read_bytes()
