"""Which run made the weights at the top of an adapter folder.

They must equal mlx-lm's byte for byte, so they cannot say it themselves. `runs/owner.json` does, by
their checksum, which also shows when another program has replaced them.
"""

import contextlib
from pathlib import Path

import msgspec

from mlx_report.runs.layout import RUNS_DIR
from mlx_report.utils.files import compute_checksum, write_json

_CLAIMS = "owner.json"


class Claim(msgspec.Struct, frozen=True):
    """The run with this id saved a file with this checksum at this step."""

    run: str
    step: int
    checksum: int


def find_owner(weights: Path) -> Claim | None:
    """None if the file is missing, or no run of ours wrote it."""
    with contextlib.suppress(OSError):
        if claims := read_claims(weights.parent):
            actual = compute_checksum(weights)
            return next((claim for claim in claims if claim.checksum == actual), None)
    return None


def record_claim(folder: Path, new: Claim, present: Claim | None) -> None:
    """Call it before the weights are replaced. Both claims are kept, so a crash loses neither."""
    write_json(folder / RUNS_DIR / _CLAIMS, [claim for claim in (new, present) if claim])


def read_claims(folder: Path) -> list[Claim]:
    try:
        return msgspec.json.decode((folder / RUNS_DIR / _CLAIMS).read_bytes(), type=list[Claim])
    except (OSError, msgspec.DecodeError):
        return []
