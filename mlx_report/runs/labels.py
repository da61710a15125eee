"""The name, note and tags that a user gives a run after it has started.

They have their own file, because a live run rewrites its `run.json`.
"""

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
    """The contents of a run's `labels.json`.

    Attributes:
        note: Replaces the note that the run was started with. An empty one removes it.
        tags: Tags to add to those that the run was started with.
        untagged: Tags to remove from them.
    """

    name: str | None = None
    note: str | None = None
    tags: list[str] = []
    untagged: list[str] = []

    def apply_to_tags(self, launch_tags: Iterable[str]) -> list[str]:
        """Return a run's current tags, given those that it was started with."""
        tags = dict.fromkeys([*launch_tags, *self.tags])
        return [tag for tag in tags if tag not in self.untagged]

    def apply_to_note(self, launch_note: str | None) -> str | None:
        """Return a run's current note, given the one that it was started with."""
        if self.note is None:
            return launch_note
        return self.note or None

    def with_changes(
        self, name: str | None, note: str | None, added: list[str], removed: list[str]
    ) -> "RunLabels":
        """Return an edited copy. For the name and the note, None keeps it and "" removes it."""
        if name is None:
            name = self.name
        elif not name:
            name = None
        if note is None:
            note = self.note
        tags = [tag for tag in self.tags if tag not in removed]
        untagged = [tag for tag in self.untagged if tag not in added]
        return RunLabels(
            name=name,
            note=note,
            tags=parse_tags(tags + added),
            untagged=parse_tags(untagged + removed),
        )


def parse_tags(tags: str | Iterable[object] | None) -> list[str]:
    """Split tags at commas, and drop empty and repeated ones.

    Raises:
        UsageError: A tag is too long.
    """
    if isinstance(tags, str):
        tags = [tags]
    parsed = []
    for item in tags or ():
        for part in str(item).split(","):
            tag = escape_surrogates(part.strip())
            if len(tag) > MAX_TAG_LENGTH:
                raise UsageError(f"a tag may have at most {MAX_TAG_LENGTH} characters: {tag!r:.90}")
            if tag:
                parsed.append(tag)
    return list(dict.fromkeys(parsed))


def read_labels(run: Path) -> RunLabels:
    """Read a run's labels. They are empty if the file is missing or, with a warning, damaged."""
    try:
        return msgspec.json.decode(decode_text((run / LABELS_FILE).read_bytes()), type=RunLabels)
    except FileNotFoundError:
        pass
    except (OSError, msgspec.DecodeError, UnicodeError):
        warn(f"{run / LABELS_FILE} is damaged; ignoring it")
    return RunLabels()


def update_labels(
    run: Path, name: str | None, note: str | None, added: list[str], removed: list[str]
) -> bool:
    """Edit a run's labels under a lock, and return whether they changed.

    For the name and the note, None keeps it and "" removes it. `added` and `removed` are tags.
    """
    with lock_folder(run):
        before = read_labels(run)
        after = before.with_changes(name, note, added, removed)
        if after != before:
            write_json(run / LABELS_FILE, after)
    return after != before
