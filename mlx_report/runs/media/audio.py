"""Audio clips, stored as WAV files."""

import io
import os
import wave
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlx_report.runs.media.base import EncodedMedia, add_caption
from mlx_report.utils.arrays import to_numpy
from mlx_report.utils.formatting import to_data_url


class Audio(EncodedMedia):
    """A WAV file, from its path or from samples: mono or stereo, int16 or floats from -1 to 1.

    `data` holds the file's bytes. Floats that go beyond 1 are scaled down to fit.
    """

    kind = "audio"
    suffix = "wav"

    def __init__(
        self, data: Any, sample_rate: int | None = None, caption: str | None = None
    ) -> None:
        if isinstance(data, str | os.PathLike):
            wav = Path(data).read_bytes()
        else:
            wav = _encode_wav(data, sample_rate)
        self._set_contents(wav, caption)

    def _set_contents(self, data: bytes, caption: str | None) -> None:
        try:
            with wave.open(io.BytesIO(data)) as file:
                self.sample_rate = file.getframerate()
                self.channels = file.getnchannels()
                self.seconds = file.getnframes() / file.getframerate()
        except (EOFError, ZeroDivisionError, wave.Error) as error:
            raise ValueError(
                "it is not an integer PCM WAV file; pass the audio samples instead"
            ) from error
        super()._set_contents(data, caption)

    def _repr_html_(self) -> str:
        source = to_data_url(self.data, "audio/wav")
        return add_caption(f'<audio controls src="{source}"></audio>', self.caption)


def _encode_wav(data: Any, sample_rate: int | None) -> bytes:
    """Encode mono or stereo samples as a 16-bit WAV file."""
    if sample_rate is None or not 0 < sample_rate < 2**29:
        raise ValueError(f"audio samples need a sample_rate, such as 24000, not {sample_rate}")
    samples = np.atleast_1d(to_numpy(data).squeeze())
    if samples.ndim == 2 and len(samples) == 2:  # The channels come first.
        samples = samples.T
    if not samples.size or samples.shape[1:] not in ((), (2,)):
        raise ValueError(f"expected mono or stereo samples, not shape {samples.shape}")
    channels = 1 if samples.ndim == 1 else 2
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((channels, 2, int(sample_rate), 0, "NONE", ""))
        file.writeframes(_to_int16(samples).tobytes())
    return buffer.getvalue()


def _to_int16(samples: NDArray[Any]) -> NDArray[np.int16]:
    """Convert samples to 16 bits. Floats beyond 1 and wider integers are scaled down to fit."""
    if samples.dtype == np.uint8:  # Its silence is 128.
        return (samples.astype(np.int16) - 128) * 256
    if samples.dtype.kind in "iu" and -(2**15) <= samples.min() <= samples.max() < 2**15:
        return samples.astype(np.int16)
    floats = np.nan_to_num(samples.astype(np.float32), posinf=1, neginf=-1)
    return np.asarray(np.rint(floats / max(np.abs(floats).max(), 1) * 32767), np.int16)
