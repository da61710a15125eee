"""The forms that weights are shipped in for MLX: the adapter alone, or fused into its base."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import mlx.core as mx

from mlx_report.evaluation.models import Model, load_mlx_model
from mlx_report.integrations.base_model import find_hub_name
from mlx_report.integrations.mlx_lm import fusing
from mlx_report.integrations.mlx_lm.models import open_model
from mlx_report.runs.layout import ADAPTER_CONFIG_FILE, TRAINING_CONFIG_FILE, WEIGHTS_FILE
from mlx_report.runs.weights import Weights
from mlx_report.utils.files import write_json
from mlx_report.utils.messages import UsageError
from mlx_report.utils.training_config import Role, filter_public_settings
from mlx_report.utils.weights import load_arrays, save_arrays

MORE_BITS = (5, 6, 8, fusing.UNQUANTIZED)


@dataclass(frozen=True)
class ExportSource:
    """What a shipment is made from.

    Attributes:
        check_room: Raises UsageError unless so many bytes fit on the disk.
    """

    adapter: Weights
    base: str
    trusted: bool
    check_room: Callable[[int], None]

    def write_settings(self, file: Path) -> None:
        settings = filter_public_settings(
            self.adapter.training_config.values_with_role(Role.LOADING)
        )
        if hub_base := find_hub_name(self.base):
            settings["model"] = hub_base
        write_json(file, settings)


class ExportFormat(Protocol):
    """One way to write the weights."""

    @property
    def name(self) -> str: ...
    @property
    def bits(self) -> int | None: ...
    @property
    def gguf(self) -> str | None: ...
    def write(self, folder: Path) -> None: ...
    def load(self, folder: Path) -> AbstractContextManager[Model]:
        """Load what was written, as its users will. Raises UsageError if that fails."""


@dataclass(frozen=True)
class AdapterAlone:
    """Its weights, and the settings that load them."""

    origin: ExportSource
    name = "the adapter"
    bits = gguf = None

    def write(self, folder: Path) -> None:
        self.origin.write_settings(folder / ADAPTER_CONFIG_FILE)
        with self.origin.adapter.checked_file() as file:
            save_arrays(folder / WEIGHTS_FILE, load_arrays(str(file)))  # without its metadata

    def load(self, folder: Path) -> AbstractContextManager[Model]:
        return _reload(
            self.origin,
            self.name,
            self.origin.base,
            Weights.from_foreign_file(folder / WEIGHTS_FILE),
        )


@dataclass(frozen=True)
class Fused:
    """A whole model. With `dequantizes`, no layer of it is quantized."""

    origin: ExportSource
    bits: int
    base_bits: int
    dequantizes: bool = False
    gguf = None

    @property
    def name(self) -> str:
        bits, is_unquantized = self.bits, self.bits == fusing.UNQUANTIZED
        if self.dequantizes or self.base_bits in (bits, fusing.UNQUANTIZED):
            return f"a fused {'unquantized' if is_unquantized else f'{bits}-bit'} model"
        layers = "unquantized" if is_unquantized else f"at {bits} bits"
        return f"a fused {self.base_bits}-bit model with the adapted layers {layers}"

    def write(self, folder: Path) -> None:
        origin = self.origin
        origin.write_settings(folder / TRAINING_CONFIG_FILE)
        with open_model(origin.base, trusted=origin.trusted, lazy=True) as model:
            model.add_adapter(origin.adapter)
            fusing.fuse(model, self.bits)
            if self.dequantizes:
                fusing.dequantize(model)
            origin.check_room(fusing.count_bytes(model))
            fusing.save(model, folder, with_code=origin.trusted)

    def load(self, folder: Path) -> AbstractContextManager[Model]:
        return _reload(self.origin, self.name, str(folder), None)


@contextmanager
def _reload(
    origin: ExportSource, name: str, source: str, adapter: Weights | None
) -> Iterator[Model]:
    trusted = origin.trusted
    with load_mlx_model("reloaded", source, adapter, trusted=trusted, use_cache=False) as model:
        if not mx.isfinite(model.loaded.log_probabilities([0], [])).any():
            raise UsageError(f"{name} gives no finite output, so nothing was shipped")
        yield model
