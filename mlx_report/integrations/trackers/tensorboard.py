"""Write TensorBoard event files into the run's folder.

Events go straight to tensorboardX's record writer. Its `SummaryWriter` would merge keys such as
`a b` and `a:b`, does not drain its queue on a flush, and blocks for good on a full disk.
"""

import contextlib
import dataclasses
import itertools
import re
import sys
import textwrap
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

import msgspec

from mlx_report.integrations.trackers.sdk_helpers import SeriesNames
from mlx_report.runs.media import Audio, EncodedImage, Histogram, Table, Text
from mlx_report.runs.records import Record, RunInfo, SummaryValues
from mlx_report.utils.config import flatten_config
from mlx_report.utils.training_callback import Status

_MARKDOWN_SYNTAX = re.compile(r"[\n\\`*_\[\]<>#|&]|^\W|^\d+\.")
# TensorBoard keeps the first hparams that it reads, so they have a file of their own, which is
# replaced when the verdict is known. Its name sorts first, since a viewer follows only the last.
_HPARAMS_FILE = "events.out.tfevents.0.hparams.mlx-report"


def import_without_torch() -> None:
    """Import tensorboardX without letting it import torch, which costs seconds and hundreds of MB.

    Call this only in a process in which no other thread is importing yet.
    """
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            import_module("tensorboardX")
        finally:
            del sys.modules["torch"]


class TensorBoardTracker:
    """Rewrites the event file at each start. Reports made after a finish go to an extra file."""

    system_samples = True
    # Rewriting is the only way to remove rolled-back steps that works in every viewer.
    starts_afresh = True

    def keep_records(self) -> None:
        """Make the next start add to the events, unless they have been removed or replaced."""
        self.starts_afresh = not self._path.exists()

    def start(self, info: RunInfo) -> None:
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.record_writer import RecordWriter

        folder = info.path / "tensorboard"
        folder.mkdir(exist_ok=True)
        self._info = info
        is_continuing = not self.starts_afresh
        self.starts_afresh = True
        if not is_continuing:
            for earlier in folder.glob("events.out.tfevents.*.mlx-report"):
                earlier.unlink()
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.mlx-report"
        self._writer = RecordWriter(str(self._path))
        self._event_class = Event
        now = time.time()
        self._write_event(Event(wall_time=now, file_version="brain.Event:2"))
        if is_continuing:
            return
        self._names = SeriesNames(lambda key: key or "_")
        # A viewer that is already open forgets the earlier file's points when it meets this.
        self._write_event(
            Event(wall_time=now, step=0, session_log=SessionLog(status=SessionLog.START))
        )
        labels = {
            "name": info.name,
            "tags": ", ".join(info.tags),
            "note": info.note,
            "group": info.group,
            "job_type": info.job_type,
        }
        self._write_texts({f"run/{name}": text for name, text in labels.items() if text}, now)
        self._summary: SummaryValues = {}
        if info.config:
            self._write_config()

    def update_config(self, settings: dict[str, Any]) -> None:
        """Add settings to the HParams tab, and to the config's text."""
        self._info = dataclasses.replace(self._info, config=self._info.config | settings)
        self._write_config()

    def _write_config(self) -> None:
        self._write_hyperparameters()
        text = msgspec.json.format(msgspec.json.encode(self._info.config)).decode()
        self._write_texts({"config": text[:100_000]}, time.time())

    def _write_texts(self, texts: dict[str, str], now: float) -> None:
        """Write texts by key, at step 0."""
        self.write(
            Record(
                step=0, time=now, values={}, media={key: Text(text) for key, text in texts.items()}
            )
        )

    def write_summary(self, summary: SummaryValues) -> None:
        """Write the results for the HParams tab: numbers as metrics, and words as hparams."""
        if summary == self._summary:
            return
        self._summary = summary
        numbers = {key: value for key, value in summary.items() if not isinstance(value, str)}
        if numbers:
            step = int(numbers.get("best/step", 0))
            self.write(Record(step=step, time=time.time(), values=numbers))
        self._write_hyperparameters()

    def _write_hyperparameters(self) -> None:
        """Replace the run's row in the HParams tab, which shows its last scalars as metrics."""
        from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData
        from tensorboardX.record_writer import RecordWriter

        info = self._info
        now = time.time()
        results = {key: value for key, value in self._summary.items() if isinstance(value, str)}
        columns = {"run/group": info.group, "run/job_type": info.job_type, **results}
        data = HParamsPluginData(version=0)
        session = data.session_start_info
        session.group_name = f"{info.name} {info.id[-6:]}"
        session.start_time_secs = now
        for name, value in (columns | flatten_config(info.config)).items():
            if isinstance(value, bool):
                session.hparams[name].bool_value = value
            elif isinstance(value, int | float) and abs(value) < 1e300:
                session.hparams[name].number_value = value
            elif value is not None:
                session.hparams[name].string_value = str(value)[:200]
        event = self._event_class(wall_time=now)
        plugin = event.summary.value.add(tag="_hparams_/session_start_info").metadata.plugin_data
        plugin.plugin_name = "hparams"
        plugin.content = data.SerializeToString()
        version = self._event_class(wall_time=now, file_version="brain.Event:2")
        with contextlib.closing(RecordWriter(str(self._path.with_name(_HPARAMS_FILE)))) as writer:
            writer.write(version.SerializeToString())
            writer.write(event.SerializeToString())

    def write(self, record: Record) -> None:
        event = self._event_class(wall_time=record.time, step=record.step)
        add_value = event.summary.value.add
        for key, number in record.values.items():
            add_value(tag=self._names.get(key), simple_value=number)
        for key, media in record.media.items():
            value = add_value(tag=self._names.get(key, media.kind))
            _FILLERS[media.kind](value, media)
        self._write_event(event)

    def flush(self) -> None:
        self._writer.flush()

    def finish(self, status: Status) -> None:
        self._writer.close()
        if not self._path.exists():
            raise FileNotFoundError("its event file was removed during the run")

    def _write_event(self, event: Any) -> None:
        self._writer.write(event.SerializeToString())


def _fill_text(value: Any, media: Text) -> None:
    """Put text into a summary value, as a code block if it would be rendered as Markdown."""
    text = media.text
    if _MARKDOWN_SYNTAX.search(text):
        text = textwrap.indent(text, "    ")
    _fill_markdown(value, text)


def _fill_table(value: Any, media: Table) -> None:
    """Put a table's first rows into a summary value, as a Markdown table."""
    rows: list[list[Any]] = [media.columns, ["---"] * len(media.columns)]
    rows += media.plain_rows()[:1000]
    lines = [f"| {' | '.join(map(_escape_cell, row))} |" for row in rows]
    _fill_markdown(value, "\n".join(lines))


def _escape_cell(cell: Any) -> str:
    """Return a cell's text, with HTML entities for the characters that Markdown could interpret."""
    if cell is None:
        return ""
    return re.sub(r"[^\w .,-]|_", lambda match: f"&#{ord(match[0])};", str(cell))


def _fill_audio(value: Any, media: Audio) -> None:
    """Put a WAV clip into a summary value."""
    audio = value.audio
    audio.sample_rate = media.sample_rate
    audio.num_channels = media.channels
    audio.length_frames = round(media.seconds * media.sample_rate)
    audio.encoded_audio_string = media.data
    audio.content_type = "audio/wav"


def _fill_markdown(value: Any, text: str) -> None:
    """Put Markdown into a summary value, for the Text tab."""
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = "DT_STRING"
    value.tensor.tensor_shape.dim.add(size=1)
    value.tensor.string_val.append(text.encode())


def _fill_histogram(value: Any, media: Histogram) -> None:
    """Put a histogram into a summary value. Its sums are estimated from the bins' midpoints."""
    middles = [low / 2 + high / 2 for low, high in itertools.pairwise(media.edges)]
    bins = list(zip(media.counts, middles, strict=True))
    histogram = value.histo
    histogram.min = media.edges[0]
    histogram.max = media.edges[-1]
    histogram.num = sum(media.counts)
    histogram.sum = sum(count * middle for count, middle in bins)
    histogram.sum_squares = sum(count * middle * middle for count, middle in bins)
    histogram.bucket_limit.extend(media.edges[1:])
    histogram.bucket.extend(media.counts)


def _fill_image(value: Any, media: EncodedImage) -> None:
    """Put an image or a GIF into a summary value."""
    value.image.width, value.image.height = media.size
    value.image.encoded_image_string = media.data


# For each kind of media, the function that puts it into a `Summary.Value` message.
_FILLERS: dict[str, Callable[[Any, Any], None]] = {
    "text": _fill_text,
    "histogram": _fill_histogram,
    "image": _fill_image,
    "video": _fill_image,
    "table": _fill_table,
    "audio": _fill_audio,
}
