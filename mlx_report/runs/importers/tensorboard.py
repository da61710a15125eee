"""Import runs from TensorBoard event files. Only their scalars are read."""

import itertools
import math
import re
import struct
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import crc32c
import numpy as np

from mlx_report.runs.importers.imported_run import (
    ImportedReport,
    ImportedRun,
    collect_keys,
    find_validation_losses,
)
from mlx_report.utils.formatting import split_words
from mlx_report.utils.messages import warn
from mlx_report.utils.metrics import find_loss_key, infer_mode, infer_split

FILE_PATTERN = "*tfevents*"

_SPLIT_FOLDER = re.compile(r"(?:\w*(?:loss|acc|accuracy)_)?([a-z]+)")
_AMBIGUOUS_SPLITS = ("test", "dev")  # People also give these names to whole runs.
_FLOAT_TYPES = {1: "<f4", 2: "<f8"}  # by TensorFlow's dtype codes
_TITLE_WORDS = ("and", "both", "versus", "vs")  # as in "Training vs. Validation Loss"


@dataclass(kw_only=True, slots=True)
class _Event:
    """The scalars of one event."""

    step: int
    time: float
    values: dict[str, float]
    is_purge: bool


@dataclass(frozen=True, kw_only=True)
class _ScalarsCurve:
    """What `add_scalars(tag, {name: value})` of the writer in `writer` put into `folder`."""

    folder: Path
    writer: Path
    tag: str
    name: str


def is_event_file(data: bytes) -> bool:
    """Return whether the data begin with a valid record header: a length and its checksum."""
    return len(data) >= 12 and _compute_masked_crc(data[:8]) == data[8:12]


def _infer_folder_split(folder: Path) -> str | None:
    """Return the split that a folder is named for. Keras keeps a run's splits in such folders."""
    word = _find_split_word(folder)
    if word not in _AMBIGUOUS_SPLITS:
        return word
    sibling_words = map(_find_split_word, folder.parent.iterdir())
    has_train_sibling = any(other and infer_split(other) == "train" for other in sibling_words)
    return word if has_train_sibling else None


def _find_split_word(folder: Path) -> str | None:
    """Return the split word in a folder name such as `train` or `loss_val`, if it has one."""
    match = _SPLIT_FOLDER.fullmatch(folder.name.lower())
    return match[1] if match and infer_split(match[1]) else None


def parse_event_files(files: Iterable[tuple[str, bytes]]) -> dict[Path, ImportedRun]:
    """Return the runs in event files, by each run's folder.

    Args:
        files: The path and the contents of each file.
    """
    from tensorboardX.proto.event_pb2 import Event

    folders: dict[Path, list[_Event]] = defaultdict(list)
    for name, data in files:
        messages = map(Event.FromString, _iter_records(name, data))
        folders[Path(name).parent].extend(map(_read_event, messages))
    groups: dict[Path, dict[Path, list[_Event]]] = defaultdict(dict)
    for folder, events in _merge_add_scalars(folders).items():
        run_folder = folder.parent if _infer_folder_split(folder) else folder
        groups[run_folder][folder] = events
    runs = {}
    for run_folder, group in sorted(groups.items()):
        _prefix_tags_with_splits(group)
        kept = [event for events in group.values() for event in _drop_purged_events(events)]
        reports = _join_into_reports(kept)
        if reports:
            runs[run_folder] = ImportedRun(
                trainer="",
                reports=reports,
                status="finished",
                reason="assumed: event files record no outcome",
                set_losses=_find_set_losses(reports),
            )
    return runs


def _read_event(message: Any) -> _Event:
    scalars = {value.tag: _read_scalar(value) for value in message.summary.value}
    return _Event(
        step=message.step,
        time=message.wall_time,
        values={tag: number for tag, number in scalars.items() if number is not None},
        is_purge=message.session_log.status == message.session_log.START,
    )


def _join_into_reports(events: list[_Event]) -> list[ImportedReport]:
    """Join the events of each step, since a writer makes an event of each value."""
    reports = []
    in_order = sorted(events, key=attrgetter("time"))
    for step, group in itertools.groupby(in_order, attrgetter("step")):
        same_step = list(group)
        values = {tag: number for event in same_step for tag, number in event.values.items()}
        if values:
            reports.append(ImportedReport(step=step, values=values, time=same_step[-1].time))
    return reports


def _find_set_losses(reports: list[ImportedReport]) -> frozenset[str]:
    """Return the losses of separate evaluation sets, each of which Transformers times."""
    keys = collect_keys(reports)
    losses = find_validation_losses(reports)
    return frozenset(key for key in losses if f"{key.removesuffix('loss')}runtime" in keys)


def _collect_tags(events: list[_Event]) -> set[str]:
    return {tag for event in events for tag in event.values}


def _merge_add_scalars(folders: dict[Path, list[_Event]]) -> dict[Path, list[_Event]]:
    """Move the curves that `add_scalars` wrote to subfolders into their writer's folder."""
    curves_by_writer: dict[Path, list[_ScalarsCurve]] = defaultdict(list)
    for folder in folders:
        curve = _recognize_add_scalars(folder, folders)
        if curve is not None:
            curves_by_writer[curve.writer].append(curve)
    merged = dict(folders)
    for writer, curves in curves_by_writer.items():
        events = list(folders[writer])
        uses = Counter([*_collect_tags(events), *map(_make_preferred_key, curves)])
        for curve in curves:
            key = _make_preferred_key(curve)
            if uses[key] > 1:
                key = _make_full_key(curve)
            for event in merged.pop(curve.folder):
                if event.values:
                    events.append(replace(event, values={key: event.values[curve.tag]}))
        merged[writer] = sorted(events, key=attrgetter("time"))  # so that a purge reaches them
    return merged


def _recognize_add_scalars(folder: Path, folders: dict[Path, list[_Event]]) -> _ScalarsCurve | None:
    """Recognize a folder of `add_scalars`: it has one tag, and is named after that tag."""
    tags = _collect_tags(folders[folder])
    if len(tags) != 1:
        return None
    (tag,) = tags
    prefixes = (f"{tag}/", f"{tag.replace('/', '_')}_")  # tensorboardX's, and PyTorch's
    for writer in folder.parents:
        if writer not in folders:
            continue
        path = folder.relative_to(writer).as_posix()
        for prefix in prefixes:
            if _sanitize_tag(path).startswith(_sanitize_tag(prefix)):
                return _ScalarsCurve(
                    folder=folder, writer=writer, tag=tag, name=path[len(prefix) :]
                )
    return None


def _sanitize_tag(text: str) -> str:
    """Replace the characters that tensorboardX replaces in a tag, but not in a folder's name."""
    return re.sub(r"[^-/\w.]", "_", text)


def _make_full_key(curve: _ScalarsCurve) -> str:
    """Return a key with both the curve's tag and its name."""
    if _is_split_name(curve.name):
        return f"{curve.name.lower()}/{curve.tag}"
    return f"{curve.tag}/{curve.name}"


def _make_preferred_key(curve: _ScalarsCurve) -> str:
    """Return a key by which the curve is recognized, if it is a loss or a held-out metric."""
    full_key = _make_full_key(curve)
    split = infer_split(curve.name)
    if split is None or find_loss_key([full_key], split):
        return full_key
    if not _is_split_name(curve.name):
        return curve.name if infer_mode(curve.name) else full_key
    title = split_words(curve.tag.rpartition("/")[2])
    subject = [word for word in title if word not in _TITLE_WORDS and not _is_split_name(word)]
    if subject in (["loss"], ["losses"]):
        return f"{curve.name.lower()}/loss"
    return full_key


def _is_split_name(name: str) -> bool:
    return name.isalpha() and len(split_words(name)) == 1 and infer_split(name) is not None


def _prefix_tags_with_splits(folders: dict[Path, list[_Event]]) -> None:
    """Prefix each tag with its folder's split, unless it names one and no other folder has it."""
    folder_counts = Counter(tag for events in folders.values() for tag in _collect_tags(events))
    for folder, events in folders.items():
        split = _infer_folder_split(folder)
        if split is None:
            continue
        keys = {
            tag: f"{split}/{tag}" if folder_counts[tag] > 1 or not infer_split(tag) else tag
            for tag in _collect_tags(events)
        }
        for event in events:
            event.values = {keys[tag]: number for tag, number in event.values.items()}


def _drop_purged_events(events: list[_Event]) -> list[_Event]:
    """Drop the events that a later writer's `purge_step` discards: those from that step on."""
    kept = []
    purged_from = math.inf
    for event in reversed(events):
        if event.is_purge:
            purged_from = min(purged_from, event.step)
        elif event.step < purged_from:
            kept.append(event)
    return kept[::-1]


def _iter_records(name: str, data: bytes) -> Iterator[bytes]:
    """Yield the payloads of a TFRecord file. At a damaged record, warn and stop.

    Each record is an 8-byte length, its 4-byte checksum, the payload and the payload's checksum.
    """
    offset = 0
    while is_event_file(data[offset : offset + 12]):
        start = offset + 12
        end = start + int.from_bytes(data[offset : offset + 8], "little")
        payload = data[start:end]
        if _compute_masked_crc(payload) != data[end : end + 4]:
            break
        yield payload
        offset = end + 4
    if offset < len(data):
        warn(f"{name} is truncated or damaged; skipping its last {len(data) - offset:,} bytes")


def _compute_masked_crc(data: bytes) -> bytes:
    """Return the checksum that TFRecord files use: a rotated and shifted CRC-32C."""
    crc = crc32c.crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _read_scalar(value: Any) -> float | None:
    """Return the number in a summary value, or None if it is not a scalar float."""
    if value.HasField("simple_value"):
        return float(value.simple_value)
    tensor = value.tensor
    if tensor.dtype not in _FLOAT_TYPES or tensor.tensor_shape.dim:
        return None
    packed = np.frombuffer(tensor.tensor_content, _FLOAT_TYPES[tensor.dtype]).tolist()
    return next(iter([*tensor.float_val, *tensor.double_val, *packed]), None)
