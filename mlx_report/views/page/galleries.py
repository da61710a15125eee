"""The generated samples and other media of the HTML page, limited to keep it small."""

import io
import re
from dataclasses import dataclass, field

import PIL.ImageSequence
from markupsafe import Markup

from mlx_report.runs.media import Audio, Histogram, Image, Media, Text, Video
from mlx_report.runs.media.base import add_caption
from mlx_report.runs.media.folder import MediaDescription
from mlx_report.runs.run import StoredRun
from mlx_report.utils.formatting import to_data_url

_THUMBNAIL_SIZE = (384, 384)
_MAX_IMAGE_BYTES = 2**13
_MAX_GIF_BYTES = 2**18
_MAX_AUDIO_BYTES = 2**20
_MAX_FRAMES = 24
_MAX_TEXT_LENGTH = 4000
_WRAPPER_BYTES = 120  # The template's markup around each item.
_SAMPLE_CONTEXT_KEY = re.compile(r"samples/\d+/(prompt|expected)")

_MediaIndex = dict[str, dict[int, MediaDescription]]  # A run's media, by key and step.


@dataclass(kw_only=True)
class GalleryRow:
    """The media that one run logged under one key.

    Attributes:
        run_index: The run's position among the ranked runs.
        steps: All the steps that have an item.
        html_by_step: The HTML of the items that fit in the page.
        prompt: For a generated sample, its prompt.
        expected: For a generated sample, its reference answer.
    """

    run_index: int
    best_step: int | None
    steps: list[int]
    html_by_step: dict[int, Markup] = field(default_factory=dict)
    prompt: str | None = None
    expected: str | None = None


@dataclass
class Gallery:
    """The media of one key, with a row for each run."""

    key: str
    rows: list[GalleryRow]

    @property
    def steps(self) -> list[int]:
        """The steps at which any run has an item in the page."""
        return sorted({step for row in self.rows for step in row.html_by_step})

    @property
    def omitted_count(self) -> int:
        """The number of items that did not fit in the page."""
        return sum(len(row.steps) - len(row.html_by_step) for row in self.rows)


def collect_galleries(runs: list[StoredRun], max_bytes: int) -> list[Gallery]:
    """Build a gallery for each media key, with as many items as fit in `max_bytes` of HTML.

    Every row gets its best, first and last step before any row gets more.
    """
    media_indexes = [run.journals.history().media() for run in runs]
    galleries: dict[str, Gallery] = {}
    queue = []
    for run_index, run in enumerate(runs):
        for key, descriptions in media_indexes[run_index].items():
            if _SAMPLE_CONTEXT_KEY.fullmatch(key):
                continue
            row = GalleryRow(
                run_index=run_index,
                best_step=run.best.step if run.best else None,
                steps=sorted(descriptions),
                prompt=_find_prompt(run, key),
                expected=_read_sample_context(run, f"{key}/expected"),
            )
            galleries.setdefault(key, Gallery(key, [])).rows.append(row)
            for priority, step in enumerate(_prioritize_steps(row)):
                queue.append((priority, key, row, step))
    queue.sort(key=lambda entry: entry[0])

    histogram_ranges = {key: _compute_histogram_range(media_indexes, key) for key in galleries}
    remaining_bytes = max_bytes
    full_rows = set()
    for _, key, row, step in queue:
        if (key, row.run_index) in full_rows:
            continue
        description = media_indexes[row.run_index][key][step]
        media = runs[row.run_index].journals.history().load(key, step, description)
        html = _render_media(media, histogram_ranges[key])
        size = len(html.encode()) + _WRAPPER_BYTES
        if size > remaining_bytes:
            full_rows.add((key, row.run_index))
        else:
            remaining_bytes -= size
            row.html_by_step[step] = html
    return list(galleries.values())


def _prioritize_steps(row: GalleryRow) -> list[int]:
    """Order a row's steps: the best, the first, the last, then so that any prefix is spread out."""
    steps = row.steps
    ordered = [steps[0], steps[-1]]
    if row.best_step is not None and row.best_step in steps:
        ordered.insert(0, row.best_step)
    # `index & -index` is the highest power of two that divides it, so this keeps halving the gaps.
    indices = sorted(range(1, len(steps)), key=lambda index: index & -index, reverse=True)
    ordered += [steps[index] for index in indices]
    return list(dict.fromkeys(ordered))


def _find_prompt(run: StoredRun, key: str) -> str | None:
    """Return a generated sample's prompt, from the run's config or else from its logged texts."""
    for number, prompt in enumerate(run.training_config.sample_prompt or [], start=1):
        if prompt and key == f"samples/{number}":
            return prompt
    return _read_sample_context(run, f"{key}/prompt")


def _read_sample_context(run: StoredRun, key: str) -> str | None:
    """Return the latest text under a sample's prompt or expected key, or None for other keys."""
    if not _SAMPLE_CONTEXT_KEY.fullmatch(key):
        return None
    texts = [media.text for _, media in run.media(key) if isinstance(media, Text)]
    return texts[-1] if texts else None


def _compute_histogram_range(media_indexes: list[_MediaIndex], key: str) -> tuple[float, float]:
    """Return one x range for all histograms of a key, so that a shift between them is visible."""
    bounds = []
    for media_index in media_indexes:
        for description in media_index.get(key, {}).values():
            edges = description.get("edges")
            if isinstance(edges, list) and edges:
                bounds += [edge for edge in (edges[0], edges[-1]) if isinstance(edge, int | float)]
    return min(bounds, default=0), max(bounds, default=1)


def _render_media(media: Media | None, histogram_range: tuple[float, float]) -> Markup:
    """Render an item as HTML, shortened if it is large. Each media class escapes its own text."""
    if isinstance(media, Histogram) and media.counts:
        return Markup(media.as_html(*histogram_range))
    if isinstance(media, Image | Video):
        try:
            return Markup(_render_image(media))
        except (OSError, SyntaxError):  # Pillow raises these for a damaged file.
            media = None
    if media is None:
        media = Text("Its file is missing or damaged.")
    elif isinstance(media, Text) and len(media.text) > _MAX_TEXT_LENGTH:
        media = Text(f"{media.text[:_MAX_TEXT_LENGTH]}…")
    elif isinstance(media, Audio) and len(media.data) > _MAX_AUDIO_BYTES:
        media = Text(f"{media.seconds:.0f} s of audio, which is in the run's folder.")
    return Markup(media._repr_html_())


def _render_image(media: Image | Video) -> str:
    """Render an image or a video as an inline `<img>`, using a thumbnail if it is large."""
    max_bytes = _MAX_GIF_BYTES if isinstance(media, Video) else _MAX_IMAGE_BYTES
    if len(media.data) > max_bytes:
        thumbnail, note = _make_thumbnail(media)
        url = to_data_url(thumbnail, "image/webp")
    else:
        note = None
        url = to_data_url(media.data, f"image/{media.suffix}")
    caption = media.caption
    if caption:
        caption = caption[:_MAX_TEXT_LENGTH]
    html = add_caption(f'<img src="{url}" alt="">', caption)
    return add_caption(html, note)


def _make_thumbnail(media: Image | Video) -> tuple[bytes, str | None]:
    """Return a small WebP copy and, for a video, a note on how many frames the copy has."""
    image = media.open()
    frame_count = getattr(image, "n_frames", 1)
    stride = frame_count // _MAX_FRAMES + 1
    duration = image.info.get("duration", 250) * stride
    frames = [
        frame.convert("RGBA")
        for index, frame in enumerate(PIL.ImageSequence.Iterator(image))
        if index % stride == 0
    ]
    for frame in frames:
        frame.thumbnail(_THUMBNAIL_SIZE)
    file = io.BytesIO()
    frames[0].save(file, "webp", save_all=True, append_images=frames[1:], duration=duration)
    note = None
    if frame_count > 1:
        note = f"A smaller copy, with {len(frames)} of the video's {frame_count:,} frames."
    return file.getvalue(), note
