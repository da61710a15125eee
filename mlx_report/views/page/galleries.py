"""The page's samples and other media, as many as keep it small enough to send."""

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

_THUMBNAIL = (384, 384)
_MAX_GIF_BYTES = 2**18
_MAX_AUDIO_BYTES = 2**20
_MAX_FRAMES = 24
_MAX_TEXT = 4000
_MARKUP_BYTES = 120  # around each item
_OF_A_SAMPLE = re.compile(r"samples/\d+/(prompt|expected)")


@dataclass
class Strip:
    """One run's values of a key. `items` has the markup of those that fit, by step."""

    run: int
    best_step: int | None
    steps: list[int]
    items: dict[int, Markup] = field(default_factory=dict)
    prompt: str | None = None
    expected: str | None = None


@dataclass
class Gallery:
    """One key's media, with a strip for each run."""

    key: str
    strips: list[Strip]

    @property
    def steps(self) -> list[int]:
        return sorted({step for strip in self.strips for step in strip.items})

    @property
    def left_out(self) -> int:
        return sum(len(strip.steps) - len(strip.items) for strip in self.strips)


def collect_galleries(runs: list[StoredRun], budget: int) -> list[Gallery]:
    """Within `budget` bytes. Each strip gets its best, first and last step before any gets more."""
    galleries: dict[str, Gallery] = {}
    queue, stored = [], [run.journals.history().media() for run in runs]
    for index, run in enumerate(runs):
        for key, by_step in stored[index].items():
            if _OF_A_SAMPLE.fullmatch(key):
                continue
            strip = Strip(index, run.best.step if run.best else None, sorted(by_step))
            strip.prompt, strip.expected = _prompt(run, key), _latest_text(run, f"{key}/expected")
            galleries.setdefault(key, Gallery(key, [])).strips.append(strip)
            queue += [(turn, key, strip, step) for turn, step in enumerate(_by_interest(strip))]
    too_large, axes = set(), {key: _axis(stored, key) for key in galleries}
    for _, key, strip, step in sorted(queue, key=lambda each: each[0]):
        if id(strip) not in too_large:
            media = runs[strip.run].journals.history().load(key, step, stored[strip.run][key][step])
            markup = _markup(media, axes[key])
            if (size := len(markup.encode()) + _MARKUP_BYTES) > budget:
                too_large.add(id(strip))
            else:
                budget, strip.items[step] = budget - size, markup
    return list(galleries.values())


def _by_interest(strip: Strip) -> list[int]:
    """After the three that matter most, they halve the gaps, so that any number is well spread."""
    steps, best = strip.steps, [strip.best_step] if strip.best_step in strip.steps else []
    between = sorted(range(1, len(steps)), key=lambda at: -(at & -at))
    return list(dict.fromkeys([*best, steps[0], steps[-1], *(steps[at] for at in between)]))


def _prompt(run: StoredRun, key: str) -> str | None:
    numbered = enumerate(run.recipe.sample_prompt or [], 1)
    given = (prompt for number, prompt in numbered if key == f"samples/{number}")
    return next(given, None) or _latest_text(run, f"{key}/prompt")


def _latest_text(run: StoredRun, key: str) -> str | None:
    found = run.media(key) if _OF_A_SAMPLE.fullmatch(key) else ()
    return next(reversed([each.text for _, each in found if isinstance(each, Text)]), None)


def _axis(stored: list[dict[str, dict[int, MediaDescription]]], key: str) -> tuple[float, float]:
    """One for all of a key's histograms, so that a drift shows as one."""
    described = (each for media in stored for each in media.get(key, {}).values())
    edges = (each["edges"] for each in described if isinstance(each.get("edges"), list))
    ends = [end for each in edges for end in each[:1] + each[-1:] if isinstance(end, int | float)]
    return min(ends, default=0), max(ends, default=1)


def _markup(media: Media | None, axis: tuple[float, float]) -> Markup:
    """Each kind escapes its own text."""
    if isinstance(media, Histogram) and media.counts:
        return Markup(media.as_html(*axis))
    try:
        if isinstance(media, Image | Video):
            return Markup(_picture(media))
    except (OSError, SyntaxError):  # Pillow's words for a damaged file
        media = None
    if media is None:
        media = Text("Its file is missing or damaged.")
    elif isinstance(media, Text) and media.text[_MAX_TEXT:]:
        media = Text(f"{media.text[:_MAX_TEXT]}…")
    elif isinstance(media, Audio) and len(media.data) > _MAX_AUDIO_BYTES:
        media = Text(f"{media.seconds:.0f} s of audio, which is in the run's folder.")
    return Markup(media._repr_html_())


def _picture(media: Image | Video) -> str:
    data, kind, note = media.data, media.suffix, None
    if len(data) > (_MAX_GIF_BYTES if isinstance(media, Video) else 2**13):
        whole, file = media.open(), io.BytesIO()
        count = getattr(whole, "n_frames", 1)
        stride, duration = count // _MAX_FRAMES + 1, whole.info.get("duration", 250)
        frames = enumerate(PIL.ImageSequence.Iterator(whole))
        kept = [frame.convert("RGBA") for at, frame in frames if at % stride == 0]
        for frame in kept:
            frame.thumbnail(_THUMBNAIL)
        kept[0].save(
            file, "webp", save_all=True, append_images=kept[1:], duration=duration * stride
        )
        data, kind = file.getvalue(), "webp"
        if count > 1:
            note = f"A smaller copy, with {len(kept)} of the video's {count:,} frames."
    source = to_data_url(data, f"image/{kind}")
    markup = f'<img src="{source}" alt="">'
    return add_caption(add_caption(markup, media.caption and media.caption[:_MAX_TEXT]), note)
