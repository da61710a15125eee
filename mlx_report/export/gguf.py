"""The weights as one GGUF file, made and run by the user's llama.cpp."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mlx_report.evaluation.endpoint import LlamaCppModel
from mlx_report.evaluation.models import Model
from mlx_report.evaluation.tasks import Task
from mlx_report.export.formats import ExportSource, Fused
from mlx_report.integrations.llama_cpp import LlamaCpp
from mlx_report.integrations.mlx_lm import fusing
from mlx_report.utils.files import get_disk_usage, remove_path
from mlx_report.utils.messages import warn

GGUF_TYPES = ("Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "F16")
_SPARE_CONTEXT = 512


def gguf_file_name(kind: str) -> str:
    return f"model-{kind}.gguf"


@dataclass(frozen=True)
class GgufConversion:
    """The unquantized file that each type is made from, in a folder that is not shipped."""

    origin: ExportSource
    llama_cpp: LlamaCpp
    scratch: Path
    title: str
    base_bits: int

    @functools.cached_property
    def whole(self) -> Path:
        folder, file = self.scratch / "fused", self.scratch / "whole.gguf"
        folder.mkdir()
        Fused(self.origin, fusing.UNQUANTIZED, self.base_bits, dequantizes=True).write(folder)
        fusing.add_legacy_tokenizer_files(self.origin.base, folder, trusted=self.origin.trusted)
        self.origin.check_room(get_disk_usage(folder))
        self.llama_cpp.convert(folder, file, self.title)
        remove_path(folder)
        return file


@dataclass(frozen=True)
class Gguf:
    """One type of file. Its server gets a context that fits the `task`."""

    conversion: GgufConversion
    gguf: str
    task: Task | None
    bits = None

    @property
    def name(self) -> str:
        return f"a GGUF of type {self.gguf}"

    def write(self, folder: Path) -> None:
        conversion = self.conversion
        conversion.llama_cpp.quantize(
            conversion.whole, folder / gguf_file_name(self.gguf), self.gguf
        )

    @contextlib.contextmanager
    def load(self, folder: Path) -> Iterator[Model]:
        """The questions go as chats, so that the file's tokenizer and template are tested too."""
        context = _SPARE_CONTEXT
        if self.task is not None:
            samples = self.task.dataset.samples
            rows = [*samples, *(sample.rejected for sample in samples if sample.rejected)]
            context += max(len(row.all_tokens) for row in rows) + self.task.max_tokens
        with self.conversion.llama_cpp.serve(folder / gguf_file_name(self.gguf), context) as server:
            model = LlamaCppModel(server)
            yield model
        if sizes := model.other_template:
            warn(
                f"llama.cpp's template or tokenizer differs: it makes {sizes.served:,} tokens of "
                f"a prompt that has {sizes.trained:,} as in training"
            )
