"""TensorBoard event files, in the run's folder.

Events go straight to tensorboardX's record writer. Its `SummaryWriter` would merge keys such as
`a b` and `a:b`, does not drain its queue on a flush, and blocks for good on a full disk.
"""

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
from mlx_report.runs.records import Record, RunInfo
from mlx_report.utils.config import flatten_config
from mlx_report.utils.training_callback import Status

_MARKDOWN = re.compile(r"[\n\\`*_\[\]<>#|&]|^\W|^\d+\.")


def import_without_torch() -> None:
    """tensorboardX imports torch if it can, which costs seconds and hundreds of megabytes.

    Only for a process in which no other thread is importing yet.
    """
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            import_module("tensorboardX")
        finally:
            del sys.modules["torch"]


class TensorBoardTracker:
    """Writes the events anew at each start. Reports made after a finish get a further file."""

    system_samples = True
    starts_afresh = True  # The one way to take back rolled-back steps that every viewer honours.

    def keep_records(self) -> None:
        """Make the next start add to the events, unless they have been removed or replaced."""
        self.starts_afresh = not self._path.exists()

    def start(self, info: RunInfo) -> None:
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.record_writer import RecordWriter

        folder = info.path / "tensorboard"
        folder.mkdir(exist_ok=True)
        is_continuing = not self.starts_afresh
        self.starts_afresh = True
        if not is_continuing:
            for earlier in folder.glob("events.out.tfevents.*.mlx-report"):
                earlier.unlink()
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.mlx-report"
        self._writer = RecordWriter(str(self._path))
        self._event = Event
        now = time.time()
        self._emit(Event(wall_time=now, file_version="brain.Event:2"))
        if is_continuing:
            return
        self._names = SeriesNames(lambda key: key or "_")
        # A viewer that is already open forgets the earlier file's points when it meets this.
        self._emit(Event(wall_time=now, step=0, session_log=SessionLog(status=SessionLog.START)))
        labels = {"name": info.name, "tags": ", ".join(info.tags), "note": info.note}
        self.write(Record(0, now, {}, {f"run/{k}": Text(v) for k, v in labels.items() if v}))
        if info.config:
            self._write_hyperparameters(info, now)
            settings = msgspec.json.format(msgspec.json.encode(info.config)).decode()
            self.write(Record(0, now, {}, {"config": Text(settings[:100_000])}))

    def _write_hyperparameters(self, info: RunInfo, now: float) -> None:
        """For the HParams tab, which takes the run's scalars as its metrics."""
        from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData

        data = HParamsPluginData(version=0)
        session = data.session_start_info
        session.group_name, session.start_time_secs = f"{info.name} {info.id[-6:]}", now
        for name, value in flatten_config(info.config).items():
            if isinstance(value, bool):
                session.hparams[name].bool_value = value
            elif isinstance(value, int | float) and abs(value) < 1e300:
                session.hparams[name].number_value = value
            elif value is not None:
                session.hparams[name].string_value = str(value)[:200]
        event = self._event(wall_time=now)
        plugin = event.summary.value.add(tag="_hparams_/session_start_info").metadata.plugin_data
        plugin.plugin_name, plugin.content = "hparams", data.SerializeToString()
        self._emit(event)

    def write(self, record: Record) -> None:
        event = self._event(wall_time=record.time, step=record.step)
        add = event.summary.value.add
        for key, number in record.values.items():
            add(tag=self._names.get(key), simple_value=number)
        for key, media in record.media.items():
            _FILLERS[media.kind](add(tag=self._names.get(key, media.kind)), media)
        self._emit(event)

    def flush(self) -> None:
        self._writer.flush()

    def finish(self, status: Status) -> None:
        self._writer.close()
        if not self._path.exists():
            raise FileNotFoundError("its event file was removed during the run")

    def _emit(self, event: Any) -> None:
        self._writer.write(event.SerializeToString())


def _fill_text(value: Any, media: Text) -> None:
    # TensorBoard renders Markdown, in which only a code block is left as it is.
    text = textwrap.indent(media.text, "    ") if _MARKDOWN.search(media.text) else media.text
    _fill_markdown(value, text)


def _fill_table(value: Any, media: Table) -> None:
    def line(cells: list[Any]) -> str:
        texts = ("" if cell is None else str(cell) for cell in cells)
        inert = (re.sub(r"[^\w .,-]|_", lambda mark: f"&#{ord(mark[0])};", text) for text in texts)
        return f"| {' | '.join(inert)} |"

    rows: list[list[Any]] = [media.columns, ["---"] * len(media.columns)]
    rows += media.plain_rows()[:1000]
    _fill_markdown(value, "\n".join(map(line, rows)))


def _fill_audio(value: Any, media: Audio) -> None:
    audio = value.audio
    audio.sample_rate, audio.num_channels = media.sample_rate, media.channels
    audio.length_frames = round(media.seconds * media.sample_rate)
    audio.encoded_audio_string, audio.content_type = media.data, "audio/wav"


def _fill_markdown(value: Any, text: str) -> None:
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = "DT_STRING"
    value.tensor.tensor_shape.dim.add(size=1)
    value.tensor.string_val.append(text.encode())


def _fill_histogram(value: Any, media: Histogram) -> None:
    middles = [low / 2 + high / 2 for low, high in itertools.pairwise(media.edges)]
    bins = list(zip(media.counts, middles, strict=True))
    histogram = value.histo
    histogram.min, histogram.max = media.edges[0], media.edges[-1]
    histogram.num = sum(media.counts)
    histogram.sum = sum(count * middle for count, middle in bins)
    histogram.sum_squares = sum(count * middle * middle for count, middle in bins)
    histogram.bucket_limit.extend(media.edges[1:])
    histogram.bucket.extend(media.counts)


def _fill_picture(value: Any, media: EncodedImage) -> None:
    value.image.width, value.image.height = media.size
    value.image.encoded_image_string = media.data


_FILLERS: dict[str, Callable[[Any, Any], None]] = {
    "text": _fill_text,
    "histogram": _fill_histogram,
    "image": _fill_picture,
    "video": _fill_picture,
    "table": _fill_table,
    "audio": _fill_audio,
}
