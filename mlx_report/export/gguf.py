"""Export a model as one GGUF file, which the user's llama.cpp converts, quantizes and serves."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mlx_report.evaluation.endpoint import LlamaCppModel
from mlx_report.evaluation.models import Model
from mlx_report.evaluation.tasks import Task
from mlx_report.export.formats import ExportSource, FusedFormat
from mlx_report.integrations.llama_cpp import LlamaCpp
from mlx_report.integrations.mlx_lm import fusing, portable
from mlx_report.runs.results import PromptUsage
from mlx_report.utils.files import get_disk_usage, remove_path
from mlx_report.utils.messages import warn

GGUF_TYPES = ("Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "F16")  # Smallest first.
_CONTEXT_MARGIN_TOKENS = 512


def gguf_file_name(gguf_type: str) -> str:
    """Return the name of the exported file for a quantization type."""
    return f"model-{gguf_type}.gguf"


@dataclass(frozen=True, kw_only=True)
class GgufConversion:
    """Converts the fused model to an unquantized GGUF once, for every type to be quantized from.

    Attributes:
        work_folder: Holds the intermediate files, and is not part of the export.
        title: The model's name in the GGUF file.
        has_draft_layers: The family has layers for multi-token prediction, which mlx-lm drops.
    """

    source: ExportSource
    llama_cpp: LlamaCpp
    work_folder: Path
    title: str
    base_bits: int
    usage: PromptUsage
    has_draft_layers: bool

    @functools.cached_property
    def unquantized_file(self) -> Path:
        """The unquantized GGUF file, which is created on first use."""
        source = self.source
        fused_folder = self.work_folder / "fused"
        gguf_file = self.work_folder / "whole.gguf"
        fused_folder.mkdir()
        fused = FusedFormat(
            source, bits=fusing.UNQUANTIZED, base_bits=self.base_bits, dequantize=True
        )
        fused.write(fused_folder)
        portable.add_legacy_tokenizer_files(
            source.base_model, fused_folder, trusted=source.trust_remote_code
        )
        portable.pin_chat_template(fused_folder, self.usage)
        source.check_disk_space(get_disk_usage(fused_folder))
        flags = ["--no-mtp"] if self.has_draft_layers else []
        self.llama_cpp.convert(fused_folder, gguf_file, self.title, *flags)
        remove_path(fused_folder)
        return gguf_file


@dataclass(frozen=True)
class GgufFormat:
    """Exports a GGUF file of one quantization type.

    Attributes:
        task: What the file will be evaluated on, which decides the server's context size.
    """

    conversion: GgufConversion
    gguf_type: str
    task: Task | None
    bits = None

    @property
    def name(self) -> str:
        return f"a GGUF of type {self.gguf_type}"

    def write(self, folder: Path) -> None:
        """Quantize the converted model into the folder."""
        file = folder / gguf_file_name(self.gguf_type)
        self.conversion.llama_cpp.quantize(self.conversion.unquantized_file, file, self.gguf_type)

    @contextlib.contextmanager
    def load(self, folder: Path) -> Iterator[Model]:
        """Serve the file with llama.cpp, and warn afterwards if it tokenized prompts differently.

        Prompts are sent as chat messages, so the file's tokenizer and template are tested too.
        """
        file = folder / gguf_file_name(self.gguf_type)
        with self.conversion.llama_cpp.serve(file, compute_context_size(self.task)) as server:
            model = LlamaCppModel(server)
            yield model
        sizes = model.other_template
        if sizes:
            warn(
                "llama.cpp's chat template or tokenizer differs from training: the same prompt "
                f"has {sizes.served:,} tokens in llama.cpp and {sizes.trained:,} in training"
            )


def compute_context_size(task: Task | None) -> int:
    """Return a context size that holds the task's longest sample and a generated answer."""
    if task is None:
        return _CONTEXT_MARGIN_TOKENS
    samples = task.dataset.samples
    rejected = [sample.rejected for sample in samples if sample.rejected]
    longest = max(len(sample.all_tokens) for sample in [*samples, *rejected])
    return longest + task.max_tokens + _CONTEXT_MARGIN_TOKENS
