"""Write a form of the weights, reload it, score it, and try a larger one if need be."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlx_report.analysis import stored
from mlx_report.analysis.exports import DEFAULT_KEEP, ExportAttempt, ExportResult
from mlx_report.analysis.verdict import Evaluation
from mlx_report.data.splits import NoHeldOutDataError
from mlx_report.evaluation.evaluator import EvalOptions, Evaluator, ModelResult, resolve_config
from mlx_report.evaluation.models import LoadedMLXModel
from mlx_report.evaluation.pipeline import predict, score
from mlx_report.evaluation.tasks import Task
from mlx_report.evaluation.usage import build_generate_flags
from mlx_report.export.destination import OutputFolder
from mlx_report.export.formats import MORE_BITS, AdapterAlone, ExportFormat, ExportSource, Fused
from mlx_report.export.gguf import GGUF_TYPES, Gguf, GgufConversion, gguf_file_name
from mlx_report.export.licence import copy_licence, licence_of
from mlx_report.export.modelfile import MODELFILE, NoModelfile, modelfile
from mlx_report.export.selection import leader_by_validation, leader_of
from mlx_report.integrations.base_model import find_hub_name
from mlx_report.integrations.llama_cpp import LlamaCpp
from mlx_report.integrations.mlx_lm import fusing
from mlx_report.integrations.mlx_lm.models import ModelBundle, open_model
from mlx_report.runs.results import PromptUsage
from mlx_report.runs.weights import Weights
from mlx_report.utils.files import get_disk_usage
from mlx_report.utils.formatting import format_bytes
from mlx_report.utils.messages import UsageError, describe_error, warn
from mlx_report.utils.system.memory import get_memory_limit
from mlx_report.utils.weights import find_non_finite, load_arrays

# Leaves any pictures in the folder, and returns the card's text. It is given the title.
WriteCard = Callable[[ExportResult, str, Path], str]


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The flags of `mlx_report ship`."""

    fuse: bool = False
    bits: int | None = None
    dequantize: bool = False
    gguf: str | bool = False  # a type, or True for the smallest that passes
    llama_cpp: str | None = None
    keep: float = DEFAULT_KEEP
    eval_options: EvalOptions = field(default_factory=EvalOptions)


def export_best_adapter(
    adapters: list[Weights],
    destination: OutputFolder,
    options: ExportOptions,
    write_card: WriteCard,
) -> ExportResult:
    """The best of the adapters. Raises UsageError if a model, the weights or room cannot be had."""
    return _Shipping(adapters, destination, options, write_card).run()


class _Shipping:
    """One shipment, from the base model's scores to the published folder."""

    def __init__(
        self,
        adapters: list[Weights],
        destination: OutputFolder,
        options: ExportOptions,
        write_card: WriteCard,
    ) -> None:
        self._adapters, self._destination, self._options = adapters, destination, options
        self._write_card, self._trusted = write_card, options.eval_options.trust_remote_code
        self._recipes = {
            each: resolve_config(each, adapters, options.eval_options) for each in adapters
        }
        self._evaluator: Evaluator | None = None
        self._task: Task | None = None  # None if there are no rows to score on
        for adapter, training_config in self._recipes.items():
            destination.check_holds_none_of(
                training_config.model, adapter.file, options.eval_options.rows.data
            )

    def run(self) -> ExportResult:
        kind, llama_cpp = self._options.gguf, None
        if kind:
            llama_cpp = LlamaCpp.find(self._options.llama_cpp)
            llama_cpp.check(kind if isinstance(kind, str) else None)
        if len(self._adapters) == 1:  # What can be refused is, before the long scoring.
            self._look_at(self._adapters[0])
        origin, shipment = self._scored() or self._unscored()
        base_bits = self._look_at(origin.adapter)
        if llama_cpp is None:
            return self._climb(shipment, self._forms(origin, base_bits))
        kinds = [kind] if isinstance(kind, str) else GGUF_TYPES[0 if self._task else -1 :]
        with self._destination.draft("conversion") as scratch:
            conversion = GgufConversion(
                origin, llama_cpp, scratch, self._destination.path.name, base_bits
            )
            return self._climb(shipment, [Gguf(conversion, kind, self._task) for kind in kinds])

    def _climb(self, shipment: ExportResult, forms: Sequence[ExportFormat]) -> ExportResult:
        *smaller, largest = forms
        for form in smaller:
            with self._destination.draft() as draft:
                shipment = self._with_a_try(shipment, form, draft)
                if shipment.is_good_enough:
                    return self._publish(shipment, draft)
        with self._destination.draft() as draft:
            return self._publish(self._with_a_try(shipment, largest, draft), draft)

    def _look_at(self, adapter: Weights) -> int:
        """Returns the bits of its base. Raises UsageError if it cannot be shipped."""
        with open_model(self._recipes[adapter].model, trusted=self._trusted, lazy=True) as model:
            model.add_adapter(adapter)
            bits, size = fusing.get_base_bits(model), self._least_size_of(model)
            if self._options.gguf and (kind := fusing.describe_non_dense_architecture(model)):
                name = model.config.get("model_type")
                raise UsageError(
                    f"--gguf takes dense models, and {name} is {kind}. --fuse takes it"
                )
            self._has_vision = "vision_config" in model.config
        with adapter.checked_file() as file:
            name, file_size = find_non_finite(load_arrays(str(file))), file.stat().st_size
        if name:
            raise UsageError(f"{adapter.file} is spoiled: its {name} is not finite")
        self._destination.check_room(size * (2 if self._options.gguf else 1) or file_size)
        if size > (limit := get_memory_limit()).size:
            raise UsageError(
                f"the fused model would take {format_bytes(size)}, and {limit.source} is "
                f"{format_bytes(limit.size)}, so it cannot be made. Close other programs, "
                "or ship with fewer --bits or the adapter alone"
            )
        return bits

    def _least_size_of(self, model: ModelBundle) -> int:
        """Of the whole model that is to be written. 0 if none is."""
        options = self._options
        if options.dequantize or options.gguf:
            return fusing.estimate_bytes(model, fusing.UNQUANTIZED)
        if options.bits is not None and options.bits < fusing.get_base_bits(model):
            return fusing.estimate_bytes(model, options.bits)
        return fusing.count_bytes(model) if options.fuse else 0

    def _scored(self) -> tuple[ExportSource, ExportResult] | None:
        """None if there are no rows to score on."""
        options = self._options.eval_options
        try:
            self._evaluator = Evaluator(self._adapters, options)
            result = leader_of(list(self._evaluator.results()))
        except NoHeldOutDataError as error:
            if options.rows.data or options.rows.split:
                raise
            warn(str(error))
            return None
        assert result.adapter is not None
        self._task = result.task
        self._training_config = self._recipes[result.adapter]
        origin = self._origin(result.adapter)
        shipment = self._with_its_scores(self._shipment(origin), result)
        return origin, replace(shipment, has_training_record=self._evaluator.trained.is_on_record)

    def _unscored(self) -> tuple[ExportSource, ExportResult]:
        if not self._destination.takes("unverified"):
            raise UsageError(
                f"{self._destination.name} holds a verified shipment, and this one cannot be "
                "verified. Name a new folder"
            )
        origin = self._origin(leader_by_validation(self._adapters))
        return origin, self._shipment(origin)

    def _origin(self, adapter: Weights) -> ExportSource:
        base = self._recipes[adapter].model
        return ExportSource(adapter, base, self._trusted, self._destination.check_room)

    def _shipment(self, origin: ExportSource) -> ExportResult:
        adapter, run = origin.adapter, origin.adapter.run
        counts = run.series("train_examples")[1].tolist() if run else []
        return ExportResult(
            training_config=adapter.training_config.with_changes(model=origin.base),
            hub_base=find_hub_name(origin.base),
            licence=licence_of(origin.base),
            is_as_trained=True,
            source=adapter.path,
            run=run,
            training_rows=int(counts[0]) if counts else None,
            has_training_record=False,
            evaluated_on_validation_set=False,
            adapter=Evaluation(adapter.step, None),
            usage=PromptUsage(),
            example=PromptUsage().flags(),
            attempts=[],
            keep=self._options.keep,
        )

    def _with_its_scores(self, shipment: ExportResult, result: ModelResult) -> ExportResult:
        run, measured, usage = shipment.run, result.evaluation, result.task.dataset.usage
        return replace(
            shipment,
            is_as_trained=result.is_as_trained,
            evaluated_on_validation_set=bool(run and stored.is_validation_set(run, measured)),
            adapter=stored.add_stored_drift(measured, run) if run else measured,
            usage=usage,
            example=build_generate_flags(
                result.task.dataset.samples, result.task.dataset.template, usage
            ),
        )

    def _forms(self, origin: ExportSource, base_bits: int) -> Sequence[ExportFormat]:
        """Smallest first. With nothing to score on, only the form that rounds least is safe."""
        options = self._options
        if options.dequantize:
            return [Fused(origin, fusing.UNQUANTIZED, base_bits, dequantizes=True)]
        if not options.fuse:
            return [AdapterAlone(origin)]
        if options.bits is not None:
            ladder = [options.bits]
        elif origin.adapter.training_config.fine_tune_type == "full":
            ladder = [base_bits]
        elif self._task is None:
            ladder = [fusing.UNQUANTIZED]
        else:
            ladder = [base_bits, *(bits for bits in MORE_BITS if bits > base_bits)]
        return [Fused(origin, bits, base_bits) for bits in ladder]

    def _with_a_try(self, shipment: ExportResult, form: ExportFormat, draft: Path) -> ExportResult:
        warn(f"writing {form.name}")
        try:
            form.write(draft)
            copy_licence(shipment.training_config.model, draft)
        except (OSError, RuntimeError) as error:  # MLX gives no error number.
            raise UsageError(
                f"cannot write {self._destination.name}: {describe_error(error)}"
            ) from error
        packaging = ExportAttempt(
            form.name,
            form.bits,
            get_disk_usage(draft),
            self._evaluate(shipment, form, draft),
            form.gguf,
        )
        shipment = replace(shipment, attempts=[*shipment.attempts, packaging])
        has_lost_vision = self._has_vision and shipment.is_fused and not fusing.has_vision(draft)
        return replace(shipment, has_lost_vision=has_lost_vision)

    def _evaluate(self, shipment: ExportResult, form: ExportFormat, draft: Path) -> Evaluation:
        """Reload what was written, and evaluate it as the adapter was."""
        with form.load(draft) as model:
            task = self._task
            if task is None or self._evaluator is None:
                return Evaluation(None, None)
            if isinstance(model, LoadedMLXModel) and form.bits is not None:
                # A whole model's tokenizer and chat template are tested too.
                task = self._evaluator.task_for(model, self._training_config)
            predictions = predict(task, model)
        return score(task, predictions, shipment.adapter)

    def _publish(self, shipment: ExportResult, draft: Path) -> ExportResult:
        if not (
            self._destination.takes(shipment.outcome) or self._destination.has_the_weights_of(draft)
        ):
            return replace(shipment, is_written=False)
        if shipment.final_attempt.gguf:
            shipment = _with_a_modelfile(shipment, self._task, draft / MODELFILE)
        card = self._write_card(shipment, self._destination.path.name, draft)
        self._destination.publish(draft, card, shipment.outcome)
        return shipment


def _with_a_modelfile(shipment: ExportResult, task: Task | None, file: Path) -> ExportResult:
    gguf = gguf_file_name(shipment.final_attempt.gguf or "")
    if task is None:
        return replace(shipment, no_modelfile_reason="there are no rows to show how it is prompted")
    questions = [sample for sample in task.dataset.samples if sample.has_prompt_and_answer]
    try:
        file.write_text(modelfile(gguf, task.dataset.template, shipment.usage, questions), "utf-8")
    except NoModelfile as why:
        return replace(shipment, no_modelfile_reason=str(why))
    return shipment
