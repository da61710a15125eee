"""The export formats in safetensors: the adapter alone, or fused into its base model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import mlx.core as mx
import msgspec

from mlx_report.evaluation.models import Model, load_mlx_model
from mlx_report.integrations.base_model import find_hub_name
from mlx_report.integrations.mlx_lm import fusing, portable
from mlx_report.integrations.mlx_lm.models import ModelBundle, open_model
from mlx_report.integrations.mlx_lm.peft import convert_to_peft
from mlx_report.runs.layout import ADAPTER_CONFIG_FILE, TRAINING_CONFIG_FILE, WEIGHTS_FILE
from mlx_report.runs.peft_config import PEFT_WEIGHTS_FILE
from mlx_report.runs.weights import Weights
from mlx_report.utils.files import write_json
from mlx_report.utils.messages import UsageError
from mlx_report.utils.training_config import Role, filter_public_settings
from mlx_report.utils.weights import load_arrays, save_arrays

# The bit widths to try in turn if fusing at the base model's own width loses too much quality.
FALLBACK_BITS = (5, 6, 8, fusing.UNQUANTIZED)


@dataclass(frozen=True, kw_only=True)
class ExportSource:
    """The adapter and the base model that an export is made from.

    Attributes:
        base_model: Its local path or its name on the Hugging Face Hub.
        check_disk_space: Raises UsageError unless so many bytes fit on the output disk.
    """

    adapter: Weights
    base_model: str
    trust_remote_code: bool
    check_disk_space: Callable[[int], None]

    @contextmanager
    def open_adapted_model(self) -> Iterator[ModelBundle]:
        """Load the base model lazily, with the adapter."""
        with open_model(self.base_model, trusted=self.trust_remote_code, lazy=True) as model:
            model.add_adapter(self.adapter)
            yield model

    def write_settings(self, file: Path) -> None:
        """Write the public settings that loading the weights needs, as JSON."""
        loading_settings = self.adapter.training_config.values_with_role(Role.LOADING)
        settings = filter_public_settings(loading_settings)
        hub_name = find_hub_name(self.base_model)
        if hub_name:
            settings["model"] = hub_name
        write_json(file, settings)


class ExportFormat(Protocol):
    """One way to write the weights to a folder, and to load them again."""

    @property
    def name(self) -> str:
        """A description for messages, such as "a fused 4-bit model"."""

    @property
    def bits(self) -> int | None:
        """The bits per weight of the adapted layers, for a fused MLX model only."""

    @property
    def gguf_type(self) -> str | None:
        """The quantization type, for a GGUF file only."""

    def write(self, folder: Path) -> None:
        """Write the files into an empty folder."""

    def load(self, folder: Path) -> AbstractContextManager[Model]:
        """Load the written files as their users will, and raise UsageError if that fails."""


@dataclass(frozen=True)
class AdapterFormat:
    """Exports only the adapter's weights, and the settings that load them."""

    source: ExportSource
    name = "the adapter"
    bits = None
    gguf_type = None

    def write(self, folder: Path) -> None:
        """Write the adapter's config, and its weights without their metadata."""
        self.source.write_settings(folder / ADAPTER_CONFIG_FILE)
        with self.source.adapter.checked_file() as file:
            save_arrays(folder / WEIGHTS_FILE, load_arrays(str(file)))

    def load(self, folder: Path) -> AbstractContextManager[Model]:
        """Load the base model with the written adapter."""
        return _load_and_check(
            self.source.base_model,
            Weights.from_foreign_file(folder / WEIGHTS_FILE),
            format_name=self.name,
            trusted=self.source.trust_remote_code,
        )


@dataclass(frozen=True)
class PeftFormat:
    """Exports the adapter in PEFT's format, for Transformers, vLLM and llama.cpp's converter."""

    source: ExportSource
    name = "a PEFT adapter"
    bits = None
    gguf_type = None

    def write(self, folder: Path) -> None:
        """Write the adapter's weights and config."""
        self.source.write_settings(folder / TRAINING_CONFIG_FILE)
        with self.source.open_adapted_model() as model:
            arrays, config = convert_to_peft(model.network, model.config)
            save_arrays(folder / PEFT_WEIGHTS_FILE, arrays, {"format": "pt"})
        config.base_model_name_or_path = find_hub_name(self.source.base_model)
        write_json(folder / ADAPTER_CONFIG_FILE, msgspec.to_builtins(config))

    def load(self, folder: Path) -> AbstractContextManager[Model]:
        """Load the base model with the written adapter."""
        return _load_and_check(
            self.source.base_model,
            Weights.from_foreign_file(folder / PEFT_WEIGHTS_FILE),
            format_name=self.name,
            trusted=self.source.trust_remote_code,
        )


@dataclass(frozen=True)
class FusedFormat:
    """Exports a complete model, with the adapter merged into the base model's weights.

    Attributes:
        bits: The bits per weight of the adapted layers.
        base_bits: The bits per weight of the base model.
        dequantize: Whether to leave no layer quantized, and to restore the original layout.
    """

    source: ExportSource
    bits: int
    base_bits: int
    dequantize: bool = False
    gguf_type = None

    @property
    def name(self) -> str:
        is_unquantized = self.bits == fusing.UNQUANTIZED
        if self.dequantize or self.base_bits in (self.bits, fusing.UNQUANTIZED):
            precision = "unquantized" if is_unquantized else f"{self.bits}-bit"
            return f"a fused {precision} model"
        precision = "unquantized" if is_unquantized else f"at {self.bits} bits"
        return f"a fused {self.base_bits}-bit model with the adapted layers {precision}"

    def write(self, folder: Path) -> None:
        """Fuse and save the model, with its code if trusted. Raise UsageError if it won't fit."""
        source = self.source
        source.write_settings(folder / TRAINING_CONFIG_FILE)
        with source.open_adapted_model() as model:
            fusing.fuse(model, self.bits)
            if self.dequantize:
                source.check_disk_space(fusing.estimate_bytes(model, fusing.UNQUANTIZED))
                portable.save(model, folder, with_code=source.trust_remote_code)
            else:
                source.check_disk_space(fusing.count_bytes(model))
                fusing.save(model, folder, with_code=source.trust_remote_code)

    def load(self, folder: Path) -> AbstractContextManager[Model]:
        """Load the written model."""
        return _load_and_check(
            str(folder), None, format_name=self.name, trusted=self.source.trust_remote_code
        )


@contextmanager
def _load_and_check(
    model_path: str, adapter: Weights | None, *, format_name: str, trusted: bool
) -> Iterator[Model]:
    """Load a model without the result cache, and raise UsageError if no output is finite."""
    with load_mlx_model("reloaded", model_path, adapter, trusted=trusted, use_cache=False) as model:
        if not mx.isfinite(model.loaded.log_probabilities([0], [])).any():
            raise UsageError(
                f"{format_name} produces NaN or infinite output, so nothing was exported"
            )
        yield model
