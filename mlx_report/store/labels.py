"""What people call a run. It has a file to itself, since a live run rewrites its `run.json`."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from ..core.formatting import encodable
from ..core.messages import UsageError, notify
from ..core.text_files import decode
from .files import write_json
from .layout import LABELS

MAX_TAG_LENGTH = 64  # W&B's limit


class Labels(msgspec.Struct, omit_defaults=True):
    """`tags` are added to those that the run was started with, and `untagged` taken from them."""

    name: str | None = None
    note: str | None = None
    tags: list[str] = []
    untagged: list[str] = []

    def tags_given(self, at_launch: Iterable[str]) -> list[str]:
        return [tag for tag in dict.fromkeys([*at_launch, *self.tags]) if tag not in self.untagged]


def checked_tags(tags: str | Iterable[object] | None) -> list[str]:
    """Each once. Commas part them too. Raises UsageError for one that is too long."""
    given = [tags] if isinstance(tags, str) else tags or ()
    parts = [encodable(part.strip()) for each in given for part in str(each).split(",")]
    if too_long := [part for part in parts if len(part) > MAX_TAG_LENGTH]:
        raise UsageError(
            f"a tag has at most {MAX_TAG_LENGTH} characters, unlike {too_long[0]!r:.90}"
        )
    return list(dict.fromkeys(filter(None, parts)))


def read_labels(run: Path) -> Labels:
    try:
        return msgspec.json.decode(decode((run / LABELS).read_bytes()), type=Labels)
    except FileNotFoundError:
        pass
    except (OSError, msgspec.DecodeError, UnicodeError):
        notify(f"{run / LABELS} is damaged, and is passed over")
    return Labels()


def write_labels(run: Path, labels: Labels) -> None:
    write_json(run / LABELS, labels)
