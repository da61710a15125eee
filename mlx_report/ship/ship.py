"""Write a form of the weights, reload it with mlx-lm, score it, and try a larger one if need be."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import mlx.core as mx

from ..core.messages import UsageError, describe, tell
from ..core.publishing import public_part
from ..core.settings import Role
from ..data.splits import NoHeldOutData, Trained, trained_rows
from ..evaluate.adapters import find_adapters
from ..evaluate.candidate import Candidate, candidate
from ..evaluate.evaluate import evaluation_of
from ..evaluate.exam import Choice, Exam, prepare_exam
from ..evaluate.measure import Measured
from ..findings.comparison import better_at_the_task, compare
from ..judge import stored
from ..judge.shipment import MOSTLY_ROUNDING, Packaging, Shipment
from ..judge.verdict import Evaluation
from ..protection.weights import first_non_finite, load_arrays, save_arrays
from ..store.files import size_on_disk, write_json
from ..store.layout import ADAPTER_CONFIG, FUSED_RECIPE, WEIGHTS
from ..store.weights import Weights
from ..trainers.base_model import name_on_the_hub
from ..trainers.mlx_lm import fusing
from ..trainers.mlx_lm.models import loaded
from .destination import Destination

# Leaves any pictures in the folder, and returns the card's text. It is given the title.
WriteCard = Callable[[Shipment, str, Path], str]

_MORE_BITS = (5, 6, 8, fusing.UNQUANTIZED)


@dataclass(frozen=True, kw_only=True)
class ShipOptions:
    """The flags of `mlx_report ship`."""

    fuse: bool = False
    bits: int | None = None
    keep: float = 0.9
    model: str | None = None
    rows: Choice = field(default_factory=Choice)
    trust_remote_code: bool = False


def choose(path: str) -> Weights:
    """The one adapter at a path, or the leader of the runs there. Raises UsageError."""
    adapters = find_adapters([path])
    by_run = {each.run.path: each for each in adapters if each.run}
    if adapters[0].is_whole_model:
        raise UsageError(f"{path} is a whole model, and ship takes a run or an adapter folder")
    if len(adapters) == 1:
        return adapters[0]
    ranking = compare([each.run for each in by_run.values() if each.run]) if by_run else None
    if len(by_run) < len(adapters) or not (ranking and ranking.winner) or ranking.contest.unlike:
        listed = ", ".join(str(each.file) for each in adapters[:5])
        raise UsageError(
            f"{path} has {len(adapters)} adapters that cannot be ranked. `mlx_report eval` scores "
            f"them. Name one, such as: {listed}"
        )
    chosen = by_run[ranking.winner.path]
    lead = {"win": "wins", "tie": "leads, though not clearly"}.get(ranking.contest.outcome, "leads")
    tell(f"of {len(adapters)} runs, {chosen.name} {lead}")
    if ablest := better_at_the_task(ranking):
        tell(f"{ablest.name} has the best task score. To ship that one, name {ablest.path}")
    return chosen


def ship(
    adapter: Weights, destination: Destination, options: ShipOptions, write_card: WriteCard
) -> Shipment:
    """Raises UsageError if the model, the weights or the room cannot be had."""
    return _Shipping(adapter, destination, options, write_card).run()


class _Shipping:
    """One shipment, from the base model's scores to the published folder."""

    def __init__(
        self,
        adapter: Weights,
        destination: Destination,
        options: ShipOptions,
        write_card: WriteCard,
    ) -> None:
        self._adapter, self._destination, self._options = adapter, destination, options
        if not (base := options.model or adapter.recipe.model):
            raise UsageError(f"{adapter.path} does not name its base model. Give --model")
        self._base, self._trusted = str(base), options.trust_remote_code
        self._write_card = write_card
        self._exam: Exam | None = None
        self._trained = Trained([], is_on_record=False)
        self._of_the_base = Measured([], {})
        destination.check_holds_none_of(base, adapter.file, options.rows.data)

    def run(self) -> Shipment:
        adapter = self._adapter
        with loaded(self._base, trusted=self._trusted, lazy=True) as model:
            model.add_adapter(adapter)
            base_bits, size = fusing.base_bits(model), fusing.size_of(model)
            self._find_exam(model.tokenizer)
        if self._exam is None and not self._destination.takes("unverified"):
            raise UsageError(
                f"{self._destination.name} holds a verified shipment, and this one cannot be "
                "verified. Name a new folder"
            )
        with adapter.reading() as file:
            name, file_size = first_non_finite(load_arrays(str(file))), file.stat().st_size
        if name:
            raise UsageError(f"{adapter.file} is spoiled: its {name} is not finite")
        is_of_the_bases_size = self._options.fuse and self._options.bits is None
        self._destination.check_room(size if is_of_the_bases_size else file_size)
        shipment = self._measure()
        *smaller, largest = self._bits_to_try(base_bits, shipment)
        for bits in smaller:
            with self._destination.draft() as draft:
                shipment = self._with_a_try(shipment, draft, bits, base_bits)
                kept = shipment.gain_kept(shipment.files)
                if kept is None or shipment.keep <= kept <= MOSTLY_ROUNDING:
                    return self._publish(shipment, draft)
        with self._destination.draft() as draft:
            return self._publish(self._with_a_try(shipment, draft, largest, base_bits), draft)

    def _publish(self, shipment: Shipment, draft: Path) -> Shipment:
        if not self._destination.takes(shipment.outcome):
            return replace(shipment, is_written=False)
        card = self._write_card(shipment, self._destination.path.name, draft)
        self._destination.publish(draft, card, shipment.outcome)
        return shipment

    def _find_exam(self, tokenizer: object) -> None:
        rows = self._options.rows
        try:
            self._trained = trained_rows([self._adapter], rows.data)
            self._exam = self._exam_for(tokenizer)
        except NoHeldOutData as error:
            if rows.data or rows.split:
                raise
            tell(str(error))

    def _exam_for(self, tokenizer: object) -> Exam:
        recipe, rows = self._adapter.recipe, self._options.rows
        return prepare_exam(recipe, tokenizer, rows, self._trained.tables)

    def _against_the_base(self, model: Candidate, exam: Exam | None) -> Evaluation:
        if exam is None:
            return Evaluation(None, None)
        return evaluation_of(
            exam, None, self._of_the_base, exam.put_to(model), model.basis(exam.rows)
        )

    def _measure(self) -> Shipment:
        adapter, exam, run = self._adapter, self._exam, self._adapter.run
        if exam is not None:
            with candidate("base", self._base, None, trusted=self._trusted) as model:
                self._of_the_base = exam.put_to(model)
        with candidate("adapter", self._base, adapter, trusted=self._trusted) as model:
            measured = replace(self._against_the_base(model, exam), step=adapter.step)
            bases = {model.basis(), model.basis(exam.rows if exam else None)}
        counts = run.series("train_examples")[1].tolist() if run else []
        return Shipment(
            recipe=adapter.recipe.changed(model=self._base),
            hub_base=name_on_the_hub(self._base),
            is_as_trained=not model.other_than_trained,
            run=run,
            training_rows=int(counts[0]) if counts else None,
            knows_its_rows=self._trained.is_on_record,
            chose_the_step=bool(run and exam and exam.is_validation_of(run)),
            adapter=stored.with_results_on(bases, measured, run) if run else measured,
            tried=[],
            keep=self._options.keep,
        )

    def _bits_to_try(self, base_bits: int, shipment: Shipment) -> list[int | None]:
        """Smallest first. With nothing to score on, only the form that rounds least is safe."""
        if not self._options.fuse or self._options.bits is not None:
            return [self._options.bits]
        if shipment.recipe.fine_tune_type == "full":
            return [base_bits]
        if self._exam is None:
            return [fusing.UNQUANTIZED]
        return [base_bits, *(bits for bits in _MORE_BITS if bits > base_bits)]

    def _with_a_try(
        self, shipment: Shipment, draft: Path, bits: int | None, base_bits: int
    ) -> Shipment:
        name = _name_of_packaging(bits, base_bits)
        tell(f"writing {name}")
        try:
            self._write(draft, bits)
        except (OSError, RuntimeError) as error:  # MLX gives no error number.
            raise UsageError(f"cannot write {self._destination.name}: {describe(error)}") from error
        source = (
            (self._base, Weights.foreign(draft / WEIGHTS)) if bits is None else (str(draft), None)
        )
        with candidate("reloaded", *source, trusted=self._trusted, afresh=True) as model:
            if not mx.isfinite(model.model.log_probabilities([0], [])).any():
                raise UsageError(f"{name} gives no finite output, so nothing was shipped")
            exam = self._exam
            if exam and bits is not None:  # Its tokenizer and chat template are on trial too.
                exam = self._exam_for(model.tokenizer)
            reloaded = self._against_the_base(model, exam)
        packaging = Packaging(name, bits, size_on_disk(draft), reloaded)
        return replace(shipment, tried=[*shipment.tried, packaging])

    def _write(self, draft: Path, bits: int | None) -> None:
        settings = public_part(self._adapter.recipe.given(Role.LOADS))
        if hub_base := name_on_the_hub(self._base):
            settings["model"] = hub_base
        if bits is None:
            write_json(draft / ADAPTER_CONFIG, settings)
            with self._adapter.reading() as file:
                save_arrays(draft / WEIGHTS, load_arrays(str(file)))  # without its metadata
            return
        write_json(draft / FUSED_RECIPE, settings)
        with loaded(self._base, trusted=self._trusted, lazy=True) as model:
            model.add_adapter(self._adapter)
            fusing.fuse(model, bits)
            self._destination.check_room(fusing.size_of(model))
            fusing.save(model, draft, with_code=self._trusted)


def _name_of_packaging(bits: int | None, base_bits: int) -> str:
    if bits is None:
        return "the adapter"
    if bits == base_bits or base_bits == fusing.UNQUANTIZED:
        return f"a fused {'unquantized' if bits == fusing.UNQUANTIZED else f'{bits}-bit'} model"
    layers = "unquantized" if bits == fusing.UNQUANTIZED else f"at {bits} bits"
    return f"a fused {base_bits}-bit model with the adapted layers {layers}"
