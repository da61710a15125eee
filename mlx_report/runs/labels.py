"""What people call a run. It has a file to itself, since a live run rewrites its `run.json`."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from mlx_report.runs.layout import LABELS_FILE
from mlx_report.utils.files import lock_folder, write_json
from mlx_report.utils.formatting import escape_surrogates
from mlx_report.utils.messages import UsageError, warn
from mlx_report.utils.text_files import decode_text

MAX_TAG_LENGTH = 64  # W&B's limit


class RunLabels(msgspec.Struct, omit_defaults=True):
    """`tags` are added to those that the run was started with, and `untagged` taken from them."""

    name: str | None = None
    note: str | None = None
    tags: list[str] = []
    untagged: list[str] = []

    def apply_to_tags(self, at_launch: Iterable[str]) -> list[str]:
        return [tag for tag in dict.fromkeys([*at_launch, *self.tags]) if tag not in self.untagged]

    def changed(
        self, name: str | None, note: str | None, added: list[str], removed: list[str]
    ) -> "RunLabels":
        """A name or a note of None stays, and an empty one goes."""
        tags = [tag for tag in self.tags if tag not in removed]
        untagged = [tag for tag in self.untagged if tag not in added]
        return RunLabels(
            self.name if name is None else name or None,
            self.note if note is None else note or None,
            parse_tags(tags + added),
            parse_tags(untagged + removed),
        )


def parse_tags(tags: str | Iterable[object] | None) -> list[str]:
    """Each once. Commas part them too. Raises UsageError for one that is too long."""
    given = [tags] if isinstance(tags, str) else tags or ()
    parts = [escape_surrogates(part.strip()) for each in given for part in str(each).split(",")]
    if too_long := [part for part in parts if len(part) > MAX_TAG_LENGTH]:
        raise UsageError(
            f"a tag has at most {MAX_TAG_LENGTH} characters, unlike {too_long[0]!r:.90}"
        )
    return list(dict.fromkeys(filter(None, parts)))


def read_labels(run: Path) -> RunLabels:
    try:
        return msgspec.json.decode(decode_text((run / LABELS_FILE).read_bytes()), type=RunLabels)
    except FileNotFoundError:
        pass
    except (OSError, msgspec.DecodeError, UnicodeError):
        warn(f"{run / LABELS_FILE} is damaged, and is passed over")
    return RunLabels()


def update_labels(
    run: Path, name: str | None, note: str | None, added: list[str], removed: list[str]
) -> bool:
    """Returns whether they differ now. Calls from several processes take turns."""
    with lock_folder(run):
        before = read_labels(run)
        after = before.changed(name, note, added, removed)
        if after != before:
            write_json(run / LABELS_FILE, after)
    return after != before
