"""The kinds of line in a journal, and how they are encoded as JSON.

docs/run-format.md is the specification. The field names are stored keys, and so is each event's
class name in lower case, unless the class sets its own `tag`.
"""

import time
from typing import Annotated, Any

import msgspec

from mlx_report.utils.config import to_json_number
from mlx_report.utils.limits import MAX_LINE_BYTES, MAX_STEP
from mlx_report.utils.training_callback import Status

Step = Annotated[int, msgspec.Meta(ge=0, le=MAX_STEP)]
Values = dict[str, Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] | float]

_NON_FINITE = ("NaN", "Infinity", "-Infinity")


class Report(msgspec.Struct, omit_defaults=True, gc=False):
    """What the training loop measured at a step."""

    step: Step
    time: float
    values: Values
    media: dict[str, dict[str, Any]] | None = None
    event: None = None  # Declared so that an event's line does not decode as a report.


class Event(msgspec.Struct, tag_field="event", tag=str.lower, kw_only=True):
    """Any line that is not a report. An event from a newer version decodes as this base class."""

    time: float = msgspec.field(default_factory=lambda: time.time())


class Start(Event):
    """A writer opened the journal. The fields identify its process where no lock can be used.

    Attributes:
        born: When the process was created.
        locked: The writer holds a lock on the journal itself.
        lock_file: The writer holds a lock on the file beside the journal.
    """

    host: str | None = None
    pid: int | None = None
    born: float | None = None
    locked: bool = True
    lock_file: bool = False
    machine: str | None = None


class System(Event):
    """System metrics, such as memory use, sampled `seconds` after the run began."""

    seconds: Step
    values: Values


class Checkpoint(Event):
    """Training reached this step, and saved or tried to."""

    step: Step


class Saved(Event):
    """The trainer wrote the intermediate checkpoint of this step, with this CRC-32C."""

    step: Step
    checksum: int


class Resume(Event):
    """Training went back to this step. Earlier reports at higher steps no longer count."""

    step: Step


class Pause(Event):
    """The wall clock advanced by `seconds` with no training. Negative if the clock was set back."""

    seconds: float


class Rescore(Event):
    """Validation has changed. Its earlier values cannot be compared with later ones."""


MEMORY_AHEAD = "memory_ahead"  # the kind of note that triggers a notification
NO_VERDICT = "no_verdict"  # the kind of note that says why a run can have no verdict


class Note(msgspec.Struct):
    """A launcher's finding about the data or the settings, which no curve would show."""

    kind: str
    message: str
    advice: str
    alarm: bool


class PreflightNotes(Event, tag="checked"):
    """A launcher's findings before its first step. They replace those of an earlier start."""

    notes: list[Note]


class Batch(Event):
    """The rows of the batch with the highest loss among the steps of the report at `step`."""

    step: Step
    file: str
    unit: str
    rows: list[int]


class Scored(Event):
    """Names the file with the per-example results behind the next report.

    Attributes:
        source: A checksum of the data file and of how its rows were scored.
        basis: The same checksum, over only the rows that were evaluated.
        examples: The number of those rows.
    """

    step: Step
    kind: str
    file: str
    basis: str | None = None
    source: str | None = None
    examples: int | None = None


class Examples(Event):
    """Names the file with the per-example values behind one key of the next report."""

    step: Step
    key: str
    file: str


class End(Event, omit_defaults=True):
    """The run's outcome. `summary` saves a reader from going through the journal."""

    status: Status
    reason: str | None
    summary: Any = None


Entry = Report | Event

_EVENT_CLASSES = {kind.__struct_config__.tag: kind for kind in Event.__subclasses__()}

# The fast path, for reports of finite numbers. Each of these is a single call into C.
encode_finite_lines = msgspec.json.Encoder().encode_lines
decode_finite_lines = msgspec.json.Decoder(Report).decode_lines
_decode_finite = msgspec.json.Decoder(Report).decode


def encode(entry: Entry) -> bytes:
    """Encode an entry as a line of JSON, with its newline.

    Raises:
        ValueError: The line is longer than the limit.
    """
    if isinstance(entry, Report | System):
        json_values: Any = {key: to_json_number(value) for key, value in entry.values.items()}
        entry = msgspec.structs.replace(entry, values=json_values)
    line = encode_finite_lines((entry,))
    if len(line) > MAX_LINE_BYTES:
        raise ValueError(
            f"{len(line):,} bytes exceed the limit of {MAX_LINE_BYTES:,} for one journal line"
        )
    return line


def decode(line: bytes) -> Entry:
    """Decode one line of a journal.

    Raises:
        ValueError: The line is damaged.
    """
    try:
        return _decode_finite(line)
    except (msgspec.ValidationError, RecursionError):
        pass
    try:
        fields = msgspec.json.decode(line)
        if "values" in fields:
            fields["values"] = {
                key: _decode_number(value) for key, value in fields["values"].items()
            }
        if "event" not in fields:
            return msgspec.convert(fields, Report)
        if fields["event"] not in _EVENT_CLASSES:
            return Event(time=float(fields["time"]))
        return msgspec.convert(
            {"time": None, "reason": None} | fields, _EVENT_CLASSES[fields["event"]]
        )
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError) as error:
        raise ValueError("not a journal entry") from error


def _decode_number(value: Any) -> Any:
    """Convert the name of a non-finite number, or an integer too large for int64, to a float."""
    too_large = type(value) is int and abs(value) >= 2**63
    return float(value) if too_large or value in _NON_FINITE else value
