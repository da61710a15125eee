"""Runs from TensorBoard event files. Only their scalars are read."""

import itertools
import math
import re
import struct
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import crc32c
import numpy as np

from ..core.messages import tell
from ..core.objective import split_of
from .imported_run import ImportedRun, Point

PATTERN = "*tfevents*"

_SPLIT_FOLDER = re.compile(r"(?:\w*(?:loss|acc|accuracy)_)?([a-z]+)")
_ALSO_NAMES_OF_RUNS = ("test", "dev")
_FLOAT_TYPES = {1: "<f4", 2: "<f8"}  # by TensorFlow's numbers


def is_event_file(data: bytes) -> bool:
    return len(data) >= 12 and _checksum(data[:8]) == data[8:12]


def split_of_folder(folder: Path) -> str | None:
    """Keras and `add_scalars` keep one run's splits in folders, under the same tags."""
    word = _split_word(folder)
    if word in _ALSO_NAMES_OF_RUNS:
        beside = map(_split_word, folder.parent.iterdir())
        return word if any(each and split_of(each) == "train" for each in beside) else None
    return word


def _split_word(folder: Path) -> str | None:
    found = _SPLIT_FOLDER.fullmatch(folder.name.lower())
    return found[1] if found and split_of(found[1]) else None


def run_in_event_files(files: dict[str, bytes]) -> Iterator[ImportedRun]:
    """The files of one folder, by name, are one run."""
    from tensorboardX.proto.event_pb2 import Event

    by_folder: dict[Path, list[Any]] = defaultdict(list)
    for name, data in files.items():
        by_folder[Path(name).parent] += map(Event.FromString, _records(name, data))
    _name_the_splits(by_folder)
    events = [event for own in by_folder.values() for event in _not_taken_back(own)]
    points = []
    # A writer makes an event of each value.
    for step, same in itertools.groupby(
        sorted(events, key=lambda e: e.wall_time), lambda e: e.step
    ):
        values, time = dict[str, float](), 0.0
        for event in same:
            found = {value.tag: _scalar(value) for value in event.summary.value}
            values |= {tag: number for tag, number in found.items() if number is not None}
            time = event.wall_time
        if values:
            points.append(Point(step, values, time))
    if points:
        yield ImportedRun("", points, "finished", "as far as its events say")


def _name_the_splits(by_folder: dict[Path, list[Any]]) -> None:
    """A tag takes its folder's split, unless it names one itself and no other folder has it."""
    values = {
        folder: [value for event in events for value in event.summary.value]
        for folder, events in by_folder.items()
    }
    folders_with = Counter(tag for own in values.values() for tag in {each.tag for each in own})
    for folder, own in values.items():
        split = split_of_folder(folder)
        for value in own:
            if split and (folders_with[value.tag] > 1 or not split_of(value.tag)):
                value.tag = f"{split}/{value.tag}"


def _not_taken_back(events: list[Any]) -> list[Any]:
    """A writer's `purge_step` takes back what was written before it, from that step on."""
    kept, purged_from = [], math.inf
    for event in reversed(events):
        if event.session_log.status == event.session_log.START:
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
        tell(f"{name} is cut short or damaged; its last {len(data) - at:,} bytes are left out")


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
