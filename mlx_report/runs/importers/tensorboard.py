"""Runs from TensorBoard event files. Only their scalars are read."""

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

from mlx_report.runs.importers.imported_run import ImportedReport, ImportedRun, validation_losses
from mlx_report.utils.formatting import split_words
from mlx_report.utils.messages import warn
from mlx_report.utils.metrics import find_loss_key, infer_mode, infer_split

PATTERN = "*tfevents*"

_SPLIT_FOLDER = re.compile(r"(?:\w*(?:loss|acc|accuracy)_)?([a-z]+)")
_ALSO_NAMES_OF_RUNS = ("test", "dev")
_FLOAT_TYPES = {1: "<f4", 2: "<f8"}  # by TensorFlow's numbers
_TITLE_WORDS = ("and", "both", "versus", "vs")  # as in "Training vs. Validation Loss"


@dataclass(kw_only=True, slots=True)
class _Event:
    """The scalars of one event."""

    step: int
    time: float
    values: dict[str, float]
    is_purge: bool


@dataclass(frozen=True, kw_only=True)
class _Curve:
    """What `add_scalars(tag, {name: value})` of the writer in `writer` put into `folder`."""

    folder: Path
    writer: Path
    tag: str
    name: str


def is_event_file(data: bytes) -> bool:
    return len(data) >= 12 and _checksum(data[:8]) == data[8:12]


def split_of_folder(folder: Path) -> str | None:
    """Keras keeps one run's splits in folders, under the same tags."""
    word = _split_word(folder)
    if word in _ALSO_NAMES_OF_RUNS:
        beside = map(_split_word, folder.parent.iterdir())
        return word if any(each and infer_split(each) == "train" for each in beside) else None
    return word


def _split_word(folder: Path) -> str | None:
    found = _SPLIT_FOLDER.fullmatch(folder.name.lower())
    return found[1] if found and infer_split(found[1]) else None


def runs_in_event_files(files: Iterable[tuple[str, bytes]]) -> dict[Path, ImportedRun]:
    """Return the runs in event files, which are given by path, each under its own folder."""
    from tensorboardX.proto.event_pb2 import Event

    folders: dict[Path, list[_Event]] = defaultdict(list)
    for name, data in files:
        messages = map(Event.FromString, _records(name, data))
        folders[Path(name).parent].extend(map(_read_event, messages))
    groups: dict[Path, dict[Path, list[_Event]]] = defaultdict(dict)
    for folder, events in _merge_add_scalars(folders).items():
        run_folder = folder.parent if split_of_folder(folder) else folder
        groups[run_folder][folder] = events
    runs = {}
    for run_folder, group in sorted(groups.items()):
        _name_the_splits(group)
        points = _points([event for events in group.values() for event in _not_taken_back(events)])
        if points:
            runs[run_folder] = ImportedRun(
                trainer="",
                points=points,
                status="finished",
                reason="as far as its events say",
                set_losses=_set_losses(points),
            )
    return runs


def _read_event(message: Any) -> _Event:
    scalars = {value.tag: _scalar(value) for value in message.summary.value}
    return _Event(
        step=message.step,
        time=message.wall_time,
        values={tag: number for tag, number in scalars.items() if number is not None},
        is_purge=message.session_log.status == message.session_log.START,
    )


def _points(events: list[_Event]) -> list[ImportedReport]:
    """Join the events of each step, since a writer makes an event of each value."""
    points = []
    in_order = sorted(events, key=attrgetter("time"))
    for step, group in itertools.groupby(in_order, attrgetter("step")):
        same_step = list(group)
        values = {tag: number for event in same_step for tag, number in event.values.items()}
        if values:
            points.append(ImportedReport(step=step, values=values, time=same_step[-1].time))
    return points


def _set_losses(points: list[ImportedReport]) -> frozenset[str]:
    """Return the losses of separate evaluation sets, each of which Transformers times."""
    keys = {key for point in points for key in point.values}
    losses = validation_losses(points)
    return frozenset(key for key in losses if f"{key.removesuffix('loss')}runtime" in keys)


def _tags(events: list[_Event]) -> set[str]:
    return {tag for event in events for tag in event.values}


def _merge_add_scalars(folders: dict[Path, list[_Event]]) -> dict[Path, list[_Event]]:
    """Move the curves that `add_scalars` wrote to subfolders into their writer's folder."""
    curves_by_writer: dict[Path, list[_Curve]] = defaultdict(list)
    for folder in folders:
        if (curve := _add_scalars_curve(folder, folders)) is not None:
            curves_by_writer[curve.writer].append(curve)
    merged = dict(folders)
    for writer, curves in curves_by_writer.items():
        events = list(folders[writer])
        uses = Counter([*_tags(events), *map(_usual_key, curves)])
        for curve in curves:
            key = _usual_key(curve)
            if uses[key] > 1:
                key = _full_key(curve)
            for event in merged.pop(curve.folder):
                if event.values:
                    events.append(replace(event, values={key: event.values[curve.tag]}))
        merged[writer] = sorted(events, key=attrgetter("time"))  # so that a purge reaches them
    return merged


def _add_scalars_curve(folder: Path, folders: dict[Path, list[_Event]]) -> _Curve | None:
    """Recognize a folder of `add_scalars`: it has one tag, and is named after that tag."""
    tags = _tags(folders[folder])
    if len(tags) != 1:
        return None
    (tag,) = tags
    prefixes = (f"{tag}/", f"{tag.replace('/', '_')}_")  # tensorboardX's, and PyTorch's
    for writer in folder.parents:
        if writer not in folders:
            continue
        path = folder.relative_to(writer).as_posix()
        for prefix in prefixes:
            if _as_tag(path).startswith(_as_tag(prefix)):
                return _Curve(folder=folder, writer=writer, tag=tag, name=path[len(prefix) :])
    return None


def _as_tag(text: str) -> str:
    """Replace the characters that tensorboardX replaces in a tag, but not in a folder's name."""
    return re.sub(r"[^-/\w.]", "_", text)


def _full_key(curve: _Curve) -> str:
    if _is_split(curve.name):
        return f"{curve.name.lower()}/{curve.tag}"
    return f"{curve.tag}/{curve.name}"


def _usual_key(curve: _Curve) -> str:
    """Return a key by which a loss or a held-out metric is recognized."""
    full_key = _full_key(curve)
    split = infer_split(curve.name)
    if split is None or find_loss_key([full_key], split):
        return full_key
    if not _is_split(curve.name):
        return curve.name if infer_mode(curve.name) else full_key
    title = split_words(curve.tag.rpartition("/")[2])
    subject = [word for word in title if word not in _TITLE_WORDS and not _is_split(word)]
    if subject in (["loss"], ["losses"]):
        return f"{curve.name.lower()}/loss"
    return full_key


def _is_split(name: str) -> bool:
    return name.isalpha() and len(split_words(name)) == 1 and infer_split(name) is not None


def _name_the_splits(folders: dict[Path, list[_Event]]) -> None:
    """Prefix each tag with its folder's split, unless it names one and no other folder has it."""
    folders_with = Counter(tag for events in folders.values() for tag in _tags(events))
    for folder, events in folders.items():
        split = split_of_folder(folder)
        if split is None:
            continue
        keys = {
            tag: f"{split}/{tag}" if folders_with[tag] > 1 or not infer_split(tag) else tag
            for tag in _tags(events)
        }
        for event in events:
            event.values = {keys[tag]: number for tag, number in event.values.items()}


def _not_taken_back(events: list[_Event]) -> list[_Event]:
    """A writer's `purge_step` takes back what was written before it, from that step on."""
    kept, purged_from = [], math.inf
    for event in reversed(events):
        if event.is_purge:
            purged_from = min(purged_from, event.step)
        elif event.step < purged_from:
            kept.append(event)
    return kept[::-1]


def _records(name: str, data: bytes) -> Iterator[bytes]:
    """Each is a length, its checksum, the bytes and their checksum."""
    at = 0
    while is_event_file(data[at : at + 12]):
        end = at + 12 + int.from_bytes(data[at : at + 8], "little")
        if _checksum(record := data[at + 12 : end]) != data[end : end + 4]:
            break
        yield record
        at = end + 4
    if at < len(data):
        warn(f"{name} is cut short or damaged; its last {len(data) - at:,} bytes are left out")


def _checksum(data: bytes) -> bytes:
    crc = crc32c.crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _scalar(value: Any) -> float | None:
    if value.HasField("simple_value"):
        return float(value.simple_value)
    tensor = value.tensor
    if tensor.dtype not in _FLOAT_TYPES or tensor.tensor_shape.dim:
        return None
    packed = np.frombuffer(tensor.tensor_content, _FLOAT_TYPES[tensor.dtype]).tolist()
    return next(iter([*tensor.float_val, *tensor.double_val, *packed]), None)
