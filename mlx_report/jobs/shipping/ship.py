"""Write a form of the weights, reload it with mlx-lm, score it, and try a larger one if need be."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import mlx.core as mx

from ...analysis.comparison import better_at_the_task, compare
from ...analysis.shipment import MOSTLY_ROUNDING, Form, Shipment
from ...analysis.verdict import evaluation
from ...core.messages import UsageError, notify
from ...protection.weights import first_non_finite, load_arrays
from ...store.examples import ExampleLoss
from ...store.files import size_on_disk, write_json
from ...store.layout import ADAPTER_CONFIG, WEIGHTS
from ...store.weights import Weights
from ...trainers import mlx_lm_fusing as fusing
from ...trainers.base_model import name_on_the_hub
from ...trainers.mlx_lm_models import loaded
from ...views import model_card
from ..adapters import find_adapters
from ..evaluation.candidate import candidate
from ..evaluation.exam import Exam, NoHeldOutData, prepare_exam
from .destination import Destination

_MORE_BITS = (5, 6, 8, fusing.UNQUANTIZED)
_NEEDED_TO_LOAD = ("fine_tune_type", "num_layers", "lora_parameters")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of `mlx_report ship`."""

    fuse: bool = False
    bits: int | None = None
    keep: float = 0.9
    model: str | None = None
    data: str | None = None
    split: str | None = None
    examples: int = 500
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
    notify(f"of {len(adapters)} runs, {chosen.name} {lead}")
    if ablest := better_at_the_task(ranking):
        notify(f"{ablest.name} has the best task score. To ship that one, name {ablest.path}")
    return chosen


def ship(adapter: Weights, destination: Destination, options: Options) -> Shipment:
    """Raises UsageError if the model, the weights or the room cannot be had."""
    return _Shipping(adapter, destination, options).run()


class _Shipping:
    """One shipment, from the base model's scores to the published folder."""

    def __init__(self, adapter: Weights, destination: Destination, options: Options) -> None:
        self._adapter, self._destination, self._options = adapter, destination, options
        if not (base := options.model or adapter.recipe.values.get("model")):
            raise UsageError(f"{adapter.path} does not name its base model. Give --model")
        self._base, self._trusted = str(base), options.trust_remote_code
        self._exam: Exam | None = None
        destination.check_holds_none_of(base, adapter.file, options.data)

    def run(self) -> Shipment:
        adapter = self._adapter
        with loaded(self._base, trusted=self._trusted, lazy=True) as model:
            model.add_adapter(adapter)
            base_bits, size = fusing.base_bits(model), fusing.size_of(model)
            self._prepare_exam(model.tokenizer)
        with adapter.reading() as file:
            name, file_size = first_non_finite(load_arrays(str(file))), file.stat().st_size
        if name:
            raise UsageError(f"{adapter.file} is spoiled: its {name} is not finite")
        is_of_the_bases_size = self._options.fuse and self._options.bits is None
        self._destination.check_room(size if is_of_the_bases_size else file_size)
        shipment = self._measure()
        ladder = self._bits_to_try(base_bits, shipment)
        for bits in ladder:
            with self._destination.draft() as draft:
                form = self._try(draft, bits, base_bits)
                shipment = replace(shipment, tried=[*shipment.tried, form])
                kept = shipment.gain_kept(form)
                if bits == ladder[-1] or kept is None or shipment.keep <= kept <= MOSTLY_ROUNDING:
                    card = model_card.write(shipment, self._destination.path.name, draft)
                    self._destination.publish(draft, card)
                    break
        return shipment

    def _prepare_exam(self, tokenizer: object) -> None:
        options = self._options
        try:
            self._exam = prepare_exam(
                self._adapter.recipe.values,
                tokenizer,
                options.data,
                options.split,
                options.examples,
            )
        except NoHeldOutData as error:
            if options.data or options.split:
                raise
            notify(str(error))

    def _measure(self) -> Shipment:
        adapter, exam, run = self._adapter, self._exam, self._adapter.run
        losses: list[list[ExampleLoss]] = []
        for name, added in (("base", None), ("adapter", adapter)):
            with candidate(name, self._base, added, trusted=self._trusted) as model:
                losses.append(model.losses(exam) if exam else [])
        is_as_trained = not model.other_than_trained
        evaluated = evaluation(run) if run and is_as_trained else None
        counted = run.series("train_examples")[1].tolist() if run else []
        return Shipment(
            settings=adapter.recipe.values | {"model": self._base},
            hub_base=name_on_the_hub(self._base),
            is_as_trained=is_as_trained,
            run=run,
            step=adapter.step,
            evaluation=evaluated if evaluated and evaluated.step == adapter.step else None,
            training_rows=int(counted[0]) if counted else exam.training_rows if exam else None,
            chose_the_step=bool(run and exam and exam.is_validation_of(run)),
            base=losses[0],
            adapter=losses[1],
            tried=[],
            keep=self._options.keep,
        )

    def _bits_to_try(self, base_bits: int, shipment: Shipment) -> list[int | None]:
        """Smallest first. With nothing to score on, only the form that rounds least is safe."""
        if not self._options.fuse or self._options.bits is not None:
            return [self._options.bits]
        if shipment.settings.get("fine_tune_type") == "full":
            return [base_bits]
        if self._exam is None:
            return [fusing.UNQUANTIZED]
        return [base_bits, *(bits for bits in _MORE_BITS if bits > base_bits)]

    def _try(self, draft: Path, bits: int | None, base_bits: int) -> Form:
        name = _name_of_form(bits, base_bits)
        notify(f"writing {name}")
        if bits is None:
            self._write_adapter(draft)
        else:
            with loaded(self._base, trusted=self._trusted, lazy=True) as unfused:
                unfused.add_adapter(self._adapter)
                fusing.fuse(unfused, bits)
                self._destination.check_room(fusing.size_of(unfused))
                fusing.save(unfused, self._base, draft, with_code=self._trusted)
        source = (
            (self._base, Weights.foreign(draft / WEIGHTS)) if bits is None else (str(draft), None)
        )
        with candidate("reloaded", *source, trusted=self._trusted, afresh=True) as model:
            if not mx.isfinite(model.model.log_probabilities([0], [])).any():
                raise UsageError(f"{name} gives no finite output, so nothing was shipped")
            if self._exam and bits is not None:  # Its tokenizer and chat template are on trial too.
                self._prepare_exam(model.model.tokenizer)
            losses = model.losses(self._exam) if self._exam else []
        return Form(name, bits, size_on_disk(draft), losses)

    def _write_adapter(self, draft: Path) -> None:
        settings = self._adapter.recipe.values
        config = {name: settings[name] for name in _NEEDED_TO_LOAD if name in settings}
        hub_base = name_on_the_hub(self._base)
        write_json(draft / ADAPTER_CONFIG, config | ({"model": hub_base} if hub_base else {}))
        with self._adapter.reading() as file:
            shutil.copyfile(file, draft / WEIGHTS)


def _name_of_form(bits: int | None, base_bits: int) -> str:
    if bits is None:
        return "the adapter"
    if bits == base_bits or base_bits == fusing.UNQUANTIZED:
        return f"a fused {'unquantized' if bits == fusing.UNQUANTIZED else f'{bits}-bit'} model"
    layers = "unquantized" if bits == fusing.UNQUANTIZED else f"at {bits} bits"
    return f"a fused {base_bits}-bit model with the adapted layers {layers}"
