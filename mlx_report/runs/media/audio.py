"""Sound."""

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

    kind, suffix = "audio", "wav"

    def __init__(
        self, data: Any, sample_rate: int | None = None, caption: str | None = None
    ) -> None:
        is_file = isinstance(data, str | os.PathLike)
        self._keep(Path(data).read_bytes() if is_file else _encode(data, sample_rate), caption)

    def _keep(self, data: bytes, caption: str | None) -> None:
        try:
            with wave.open(io.BytesIO(data)) as file:
                self.sample_rate, self.channels = file.getframerate(), file.getnchannels()
                self.seconds = file.getnframes() / file.getframerate()
        except (EOFError, ZeroDivisionError, wave.Error) as error:
            raise ValueError("it is not a WAV file of whole numbers; pass its samples") from error
        super()._keep(data, caption)

    def _repr_html_(self) -> str:
        source = to_data_url(self.data, "audio/wav")
        return add_caption(f'<audio controls src="{source}"></audio>', self.caption)


def _encode(data: Any, sample_rate: int | None) -> bytes:
    if sample_rate is None or not 0 < sample_rate < 2**29:
        raise ValueError(f"samples need their sample_rate, such as 24000, not {sample_rate}")
    samples = np.atleast_1d(to_numpy(data).squeeze())
    samples = samples.T if samples.ndim == 2 and len(samples) == 2 else samples
    if not samples.size or samples.shape[1:] not in ((), (2,)):
        raise ValueError(f"expected the samples of one or two channels, not shape {samples.shape}")
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((samples.ndim, 2, int(sample_rate), 0, "NONE", ""))
        file.writeframes(_to_int16(samples).tobytes())
    return buffer.getvalue()


def _to_int16(samples: NDArray[Any]) -> NDArray[np.int16]:
    if samples.dtype == np.uint8:  # Its silence is 128.
        return (samples.astype(np.int16) - 128) * 256
    if samples.dtype.kind in "iu" and -(2**15) <= samples.min() <= samples.max() < 2**15:
        return samples.astype(np.int16)
    floats = np.nan_to_num(samples.astype(np.float32), posinf=1, neginf=-1)
    return np.asarray(np.rint(floats / max(np.abs(floats).max(), 1) * 32767), np.int16)
