"""The forms that weights are shipped in for MLX: the adapter alone, or fused into its base."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import mlx.core as mx

from ..core.messages import UsageError
from ..core.publishing import public_part
from ..core.settings import Role
from ..evaluation.candidate import candidate
from ..evaluation.exam import Baseline, Exam
from ..judge.verdict import Evaluation
from ..protection.weights import load_arrays, save_arrays
from ..store.files import write_json
from ..store.layout import ADAPTER_CONFIG, FUSED_RECIPE, WEIGHTS
from ..store.weights import Weights
from ..trainers.base_model import name_on_the_hub
from ..trainers.mlx_lm import fusing
from ..trainers.mlx_lm.models import loaded

MORE_BITS = (5, 6, 8, fusing.UNQUANTIZED)


@dataclass(frozen=True)
class Origin:
    """What a shipment is made from, and is to be scored on.

    Attributes:
        exam_for: Gives the exam for a tokenizer, if there are rows to score on.
        check_room: Raises UsageError unless so many bytes fit on the disk.
    """

    adapter: Weights
    base: str
    trusted: bool
    check_room: Callable[[int], None]
    exam_for: Callable[[object], Exam] | None = None
    exam: Exam | None = None
    baseline: Baseline | None = None

    def write_settings(self, file: Path) -> None:
        settings = public_part(self.adapter.recipe.given(Role.LOADS))
        if hub_base := name_on_the_hub(self.base):
            settings["model"] = hub_base
        write_json(file, settings)


class Form(Protocol):
    """One way to write the weights."""

    @property
    def name(self) -> str: ...
    @property
    def bits(self) -> int | None: ...
    @property
    def gguf(self) -> str | None: ...
    def write(self, folder: Path) -> None: ...
    def measure(self, folder: Path) -> Evaluation:
        """Load what was written, as its users will. Raises UsageError if that fails."""


@dataclass(frozen=True)
class AdapterAlone:
    """Its weights, and the settings that load them."""

    origin: Origin
    name = "the adapter"
    bits = gguf = None

    def write(self, folder: Path) -> None:
        self.origin.write_settings(folder / ADAPTER_CONFIG)
        with self.origin.adapter.reading() as file:
            save_arrays(folder / WEIGHTS, load_arrays(str(file)))  # without its metadata

    def measure(self, folder: Path) -> Evaluation:
        return _reloaded(
            self.origin, self.name, self.origin.base, Weights.foreign(folder / WEIGHTS)
        )


@dataclass(frozen=True)
class Fused:
    """A whole model. With `dequantizes`, no layer of it is quantized."""

    origin: Origin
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
        origin.write_settings(folder / FUSED_RECIPE)
        with loaded(origin.base, trusted=origin.trusted, lazy=True) as model:
            model.add_adapter(origin.adapter)
            fusing.fuse(model, self.bits)
            if self.dequantizes:
                fusing.dequantize(model)
            origin.check_room(fusing.size_of(model))
            fusing.save(model, folder, with_code=origin.trusted)

    def measure(self, folder: Path) -> Evaluation:
        return _reloaded(self.origin, self.name, str(folder), None)


def _reloaded(origin: Origin, name: str, source: str, adapter: Weights | None) -> Evaluation:
    with candidate("reloaded", source, adapter, trusted=origin.trusted, afresh=True) as model:
        if not mx.isfinite(model.model.log_probabilities([0], [])).any():
            raise UsageError(f"{name} gives no finite output, so nothing was shipped")
        if origin.exam is None or origin.exam_for is None or origin.baseline is None:
            return Evaluation(None, None)
        # A whole model's tokenizer and chat template are on trial too.
        exam = origin.exam if adapter else origin.exam_for(model.tokenizer)
        return exam.put_to(model, origin.baseline, model.basis(exam.rows), with_the_blind=False)
