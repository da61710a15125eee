"""Record which run saved the weights at the top of an adapter folder.

Those weights must equal mlx-lm's byte for byte, so they cannot name the run in their metadata.
Instead `runs/owner.json` lists their checksum, which also shows when another program replaced them.
"""

import contextlib
from pathlib import Path

import msgspec

from mlx_report.runs.layout import RUNS_DIR
from mlx_report.utils.files import compute_checksum, write_json

_CLAIMS_FILE = "owner.json"


class Claim(msgspec.Struct, frozen=True):
    """The run with this id saved a file with this checksum at this step."""

    run: str
    step: int
    checksum: int


def find_owner(weights: Path) -> Claim | None:
    """Return the claim that matches a weights file. None if it is missing or no run claims it."""
    with contextlib.suppress(OSError):
        claims = read_claims(weights.parent)
        if claims:
            checksum = compute_checksum(weights)
            return next((claim for claim in claims if claim.checksum == checksum), None)
    return None


def record_claim(folder: Path, new: Claim, present: Claim | None) -> None:
    """Record the claim of the weights that are about to replace an adapter folder's.

    Call it before they are replaced. The present claim is kept too, so a crash loses neither.
    """
    write_json(folder / RUNS_DIR / _CLAIMS_FILE, [claim for claim in (new, present) if claim])


def read_claims(folder: Path) -> list[Claim]:
    """Read an adapter folder's claims. There are none if the file is missing or damaged."""
    try:
        return msgspec.json.decode(
            (folder / RUNS_DIR / _CLAIMS_FILE).read_bytes(), type=list[Claim]
        )
    except (OSError, msgspec.DecodeError):
        return []
