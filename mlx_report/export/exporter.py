"""Export the best adapter: write it, reload and score it, and try a larger format if it fails."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlx_report.analysis import stored_results
from mlx_report.analysis.exports import DEFAULT_KEEP, ExportAttempt, ExportResult
from mlx_report.analysis.findings.memorization import Memorization
from mlx_report.analysis.verdict import Evaluation
from mlx_report.data.splits import NoHeldOutDataError
from mlx_report.data.trained_rows import is_training_file_unchanged
from mlx_report.evaluation.evaluator import EvalOptions, Evaluator, ModelResult, resolve_config
from mlx_report.evaluation.models import LoadedMLXModel
from mlx_report.evaluation.pipeline import measure_training_fit, predict, score
from mlx_report.evaluation.retention import predict_retention, score_retention
from mlx_report.evaluation.tasks import Task
from mlx_report.evaluation.usage import build_generate_flags
from mlx_report.export.destination import OutputFolder
from mlx_report.export.formats import (
    FALLBACK_BITS,
    AdapterFormat,
    ExportFormat,
    ExportSource,
    FusedFormat,
    PeftFormat,
)
from mlx_report.export.gguf import (
    GGUF_TYPES,
    GgufConversion,
    GgufFormat,
    compute_context_size,
    gguf_file_name,
)
from mlx_report.export.licence import copy_licence_files, read_licence
from mlx_report.export.modelfile import MODELFILE, ModelfileError, render_modelfile
from mlx_report.export.selection import select_best_by_validation, select_best_result
from mlx_report.integrations.base_model import find_hub_name
from mlx_report.integrations.llama_cpp import LlamaCpp
from mlx_report.integrations.mlx_lm import fusing, portable
from mlx_report.integrations.mlx_lm.families import find_family
from mlx_report.integrations.mlx_lm.models import ModelBundle
from mlx_report.integrations.mlx_lm.peft import convert_to_peft
from mlx_report.runs.results import PromptUsage, TrainingFit
from mlx_report.runs.weights import Weights
from mlx_report.utils.files import get_disk_usage
from mlx_report.utils.formatting import format_bytes
from mlx_report.utils.messages import UsageError, describe_error, warn
from mlx_report.utils.system.memory import get_memory_limit
from mlx_report.utils.weights import find_non_finite, load_arrays

# Given the result, a title and the export's folder, it writes any images into the folder and
# returns the model card's text.
WriteCard = Callable[[ExportResult, str, Path], str]


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The flags of `mlx_report ship`.

    Attributes:
        gguf: A GGUF quantization type, or True for the smallest type that passes verification.
        keep: The share of the adapter's gain that the export must retain.
    """

    fuse: bool = False
    bits: int | None = None
    dequantize: bool = False
    peft: bool = False
    gguf: str | bool = False
    llama_cpp: str | None = None
    keep: float = DEFAULT_KEEP
    eval_options: EvalOptions = field(default_factory=EvalOptions)


def export_best_adapter(
    adapters: list[Weights],
    destination: OutputFolder,
    options: ExportOptions,
    write_card: WriteCard,
    memorization: Memorization | None = None,
) -> ExportResult:
    """Select the best of the adapters, export it to `destination`, and verify the written files.

    Args:
        memorization: The weights to export if the best adapter has no gain on held-out rows.

    Raises:
        UsageError: A model or the weights cannot be used, or disk space or memory is short.
    """
    exporter = _Exporter(
        adapters=adapters, destination=destination, options=options, write_card=write_card
    )
    return exporter.run(memorization)


@dataclass(frozen=True)
class _BaseInfo:
    """The base model's bits per weight, and the parts of it that mlx-lm drops."""

    bits: int
    has_vision: bool
    has_draft_layers: bool


class _Exporter:
    """Carries out one export, from scoring the adapters to publishing the folder."""

    def __init__(
        self,
        *,
        adapters: list[Weights],
        destination: OutputFolder,
        options: ExportOptions,
        write_card: WriteCard,
    ) -> None:
        self._adapters = adapters
        self._destination = destination
        self._options = options
        self._write_card = write_card
        self._trust_remote_code = options.eval_options.trust_remote_code
        self._configs = {
            adapter: resolve_config(adapter, adapters, options.eval_options) for adapter in adapters
        }
        self._evaluator: Evaluator | None = None
        self._task: Task | None = None  # It stays None if there are no held-out rows.
        self._regression_task: Task | None = None
        data_path = options.eval_options.rows.data
        for adapter, config in self._configs.items():
            destination.check_contains_none_of(config.model, adapter.file, data_path)

    def run(self, memorization: Memorization | None) -> ExportResult:
        """Select an adapter, and export it in the smallest requested format that is good enough."""
        gguf = self._options.gguf
        llama_cpp = None
        if gguf:
            llama_cpp = LlamaCpp.find(self._options.llama_cpp)
            llama_cpp.check(gguf if isinstance(gguf, str) else None)
        checked: dict[Weights, _BaseInfo] = {}
        if len(self._adapters) == 1:  # Fail before the slow evaluation, if possible.
            checked[self._adapters[0]] = self._check_exportable(self._adapters[0])
        source, result = self._select_by_evaluation() or self._select_without_evaluation()
        if memorization and result.verdict and not result.verdict.is_worth_shipping:
            source, result = self._select_memorized(memorization, source, result)
        self._selected_config = self._configs[source.adapter]
        base = checked.get(source.adapter) or self._check_exportable(source.adapter)

        if llama_cpp is None:
            formats = self._list_safetensors_formats(source, base.bits)
            return self._export_first_good_format(result, formats, base)
        with self._destination.staging_folder("conversion") as work_folder:
            conversion = GgufConversion(
                source=source,
                llama_cpp=llama_cpp,
                work_folder=work_folder,
                title=self._destination.path.name,
                base_bits=base.bits,
                usage=result.usage,
                has_draft_layers=base.has_draft_layers,
            )
            return self._export_first_good_format(result, self._list_gguf_formats(conversion), base)

    def _check_exportable(self, adapter: Weights) -> _BaseInfo:
        """Check that an adapter can be exported as requested, and describe its base model.

        Raises:
            UsageError: The model does not suit the format, the weights are not finite, or disk
                space or memory is short.
        """
        options = self._options
        if adapter.is_peft and not (options.fuse or options.gguf or options.peft):
            raise UsageError(f"{adapter.path} is a PEFT adapter. Pass --fuse, --gguf or --peft")
        with self._make_source(adapter).open_adapted_model() as model:
            base = _BaseInfo(
                bits=fusing.get_base_bits(model),
                has_vision="vision_config" in model.config,
                has_draft_layers=bool(options.gguf)
                and find_family(model.network, model.config).has_draft_layers,
            )
            fused_bytes = self._estimate_fused_bytes(model)
            # These conversions are lazy, so they cost nothing but their checks.
            if options.peft:
                convert_to_peft(model.network, model.config)
            elif options.gguf or options.dequantize:
                fusing.fuse(model, fusing.UNQUANTIZED)
                portable.restore_weights(model)

        with adapter.checked_file() as file:
            non_finite = find_non_finite(load_arrays(str(file)))
            adapter_bytes = file.stat().st_size
        if non_finite:
            raise UsageError(
                f"{adapter.file} is unusable: {non_finite} contains NaN or infinite values"
            )

        copies = 2 if self._options.gguf else 1  # A GGUF is converted from a fused copy.
        self._destination.check_disk_space(fused_bytes * copies or adapter_bytes)
        limit = get_memory_limit()
        if fused_bytes > limit.size:
            raise UsageError(
                f"not enough memory: the fused model needs {format_bytes(fused_bytes)}, but "
                f"{limit.source} is {format_bytes(limit.size)}. Lower --bits, or export only the "
                "adapter"
            )
        return base

    def _estimate_fused_bytes(self, model: ModelBundle) -> int:
        """Return the minimum size of the fused model, or 0 if only the adapter is exported."""
        options = self._options
        if options.dequantize or options.gguf:
            return fusing.estimate_bytes(model, fusing.UNQUANTIZED)
        if options.bits is not None and options.bits < fusing.get_base_bits(model):
            return fusing.estimate_bytes(model, options.bits)
        return fusing.count_bytes(model) if options.fuse else 0

    def _select_by_evaluation(self) -> tuple[ExportSource, ExportResult] | None:
        """Evaluate the adapters and select the best. Return None if there are no held-out rows."""
        options = self._options.eval_options
        try:
            self._evaluator = Evaluator(self._adapters, options)
            best = select_best_result(list(self._evaluator.results()))
        except NoHeldOutDataError as error:
            if options.rows.data or options.rows.split or options.regression:
                raise
            warn(str(error))
            return None
        assert best.adapter is not None
        self._task = best.task
        self._regression_task = best.retention_tasks.get("regression")
        source = self._make_source(best.adapter)
        result = _add_adapter_scores(self._make_initial_result(source), best)
        return source, replace(result, has_training_record=self._evaluator.trained.is_on_record)

    def _select_memorized(
        self, memorization: Memorization, source: ExportSource, result: ExportResult
    ) -> tuple[ExportSource, ExportResult]:
        """Switch to the weights that reproduce the most training answers, and evaluate those."""
        weights = memorization.weights
        if (weights.run, weights.step) != (source.adapter.run, source.adapter.step):
            weights = weights.with_name(f"step {weights.step:,}")
            self._adapters = [weights]
            self._configs[weights] = resolve_config(weights, [weights], self._options.eval_options)
            self._destination.check_contains_none_of(weights.file)
            source, result = self._select_by_evaluation() or self._select_without_evaluation()
        if result.verdict and result.verdict.is_worth_shipping:
            return source, result
        return source, replace(result, memorization=memorization)

    def _select_without_evaluation(self) -> tuple[ExportSource, ExportResult]:
        """Select an adapter by its run's validation results, for an unverified export."""
        if not self._destination.accepts("unverified"):
            raise UsageError(
                f"{self._destination.name} contains a verified export, and the new one cannot be "
                "verified. Choose a new folder"
            )
        source = self._make_source(select_best_by_validation(self._adapters))
        return source, self._make_initial_result(source)

    def _make_source(self, adapter: Weights) -> ExportSource:
        return ExportSource(
            adapter=adapter,
            base_model=self._configs[adapter].model,
            trust_remote_code=self._trust_remote_code,
            check_disk_space=self._destination.check_disk_space,
        )

    def _make_initial_result(self, source: ExportSource) -> ExportResult:
        """Return a result that describes the adapter, with no scores or attempts yet."""
        adapter = source.adapter
        run = adapter.run
        row_counts = run.series("train_examples")[1].tolist() if run else []
        return ExportResult(
            training_config=adapter.training_config.with_changes(model=source.base_model),
            hub_base=find_hub_name(source.base_model),
            licence=read_licence(source.base_model),
            is_as_trained=True,
            source=adapter.path,
            run=run,
            training_rows=int(row_counts[0]) if row_counts else None,
            has_training_record=False,
            evaluated_on_validation_set=False,
            adapter=Evaluation(adapter.step, None),
            usage=PromptUsage(),
            example=PromptUsage().flags(),
            attempts=[],
            keep=self._options.keep,
            is_peft=self._options.peft,
        )

    def _list_safetensors_formats(
        self, source: ExportSource, base_bits: int
    ) -> Sequence[ExportFormat]:
        """List the formats to try without --gguf, smallest first."""
        options = self._options
        if options.dequantize:
            return [
                FusedFormat(source, bits=fusing.UNQUANTIZED, base_bits=base_bits, dequantize=True)
            ]
        if options.peft:
            return [PeftFormat(source)]
        if not options.fuse:
            return [AdapterFormat(source)]
        if options.bits is not None:
            bit_widths = [options.bits]
        elif source.adapter.training_config.fine_tune_type == "full":
            bit_widths = [base_bits]
        elif self._task is None:  # With nothing to verify on, only the least rounding is safe.
            bit_widths = [fusing.UNQUANTIZED]
        else:
            bit_widths = [base_bits, *(bits for bits in FALLBACK_BITS if bits > base_bits)]
        return [FusedFormat(source, bits=bits, base_bits=base_bits) for bits in bit_widths]

    def _list_gguf_formats(self, conversion: GgufConversion) -> Sequence[ExportFormat]:
        """List the GGUF formats to try, smallest first."""
        if isinstance(self._options.gguf, str):
            gguf_types = [self._options.gguf]
        elif self._task is None:  # With nothing to verify on, only the least rounding is safe.
            gguf_types = [GGUF_TYPES[-1]]
        else:
            gguf_types = list(GGUF_TYPES)
        return [GgufFormat(conversion, gguf_type, self._task) for gguf_type in gguf_types]

    def _export_first_good_format(
        self, result: ExportResult, formats: Sequence[ExportFormat], base: _BaseInfo
    ) -> ExportResult:
        """Try the formats in order, and publish the first that is good enough, or else the last."""
        *smaller_formats, largest_format = formats
        for export_format in smaller_formats:
            with self._destination.staging_folder() as staging:
                result = self._try_format(result, export_format, staging, base)
                if result.is_good_enough:
                    return self._publish(result, staging)
        with self._destination.staging_folder() as staging:
            result = self._try_format(result, largest_format, staging, base)
            return self._publish(result, staging)

    def _try_format(
        self, result: ExportResult, export_format: ExportFormat, staging: Path, base: _BaseInfo
    ) -> ExportResult:
        """Write and evaluate one format, and return the result with that attempt added."""
        warn(f"writing {export_format.name}")
        try:
            export_format.write(staging)
            copy_licence_files(result.training_config.model, staging)
        except (OSError, RuntimeError) as error:  # MLX raises RuntimeError, with no errno.
            raise UsageError(
                f"cannot write {self._destination.name}: {describe_error(error)}"
            ) from error
        reloaded, training_fit = self._reload_and_evaluate(result, export_format, staging)
        attempt = ExportAttempt(
            name=export_format.name,
            bits=export_format.bits,
            size=get_disk_usage(staging),
            reloaded=reloaded,
            gguf=export_format.gguf_type,
            training_fit=training_fit,
        )
        result = replace(result, attempts=[*result.attempts, attempt])
        has_lost_vision = base.has_vision and result.is_fused and not fusing.has_vision(staging)
        return replace(result, has_lost_vision=has_lost_vision)

    def _reload_and_evaluate(
        self, result: ExportResult, export_format: ExportFormat, staging: Path
    ) -> tuple[Evaluation, TrainingFit | None]:
        """Load the written files, and evaluate them on the same task as the adapter."""
        with export_format.load(staging) as model:
            task = self._task
            if task is None or self._evaluator is None:
                return Evaluation(None, None), None
            if isinstance(model, LoadedMLXModel) and export_format.bits is not None:
                # Use the fused model's own tokenizer and chat template, to test those too.
                task = self._evaluator.task_for(model, self._selected_config)
            predictions = predict(task, model)
            training_fit = None
            if result.memorization and is_training_file_unchanged(task.dataset.training_config):
                training_fit = measure_training_fit(task, model)
            regression = None
            if self._regression_task is not None and result.adapter.regression is not None:
                answers = predict_retention(self._regression_task, model)
                regression = score_retention(
                    self._regression_task, answers, result.adapter.regression
                )
        evaluation = score(task, predictions, result.adapter)
        return replace(evaluation, regression=regression), training_fit

    def _publish(self, result: ExportResult, staging: Path) -> ExportResult:
        """Add the model card and publish the files, unless they would replace a better export."""
        destination = self._destination
        outcome = "regressed" if result.regression_outcome == "worse" else result.outcome
        if not (destination.accepts(outcome) or destination.has_same_weights(staging)):
            return replace(result, is_written=False)
        if result.final_attempt.gguf:
            result = _write_modelfile(result, self._task, staging / MODELFILE)
        card = self._write_card(result, destination.path.name, staging)
        destination.publish(staging, card, outcome)
        return result


def _add_adapter_scores(result: ExportResult, evaluated: ModelResult) -> ExportResult:
    """Return the result with the adapter's evaluation, and with how the model is prompted."""
    run = result.run
    evaluation = evaluated.evaluation
    dataset = evaluated.task.dataset
    return replace(
        result,
        is_as_trained=evaluated.is_as_trained,
        evaluated_on_validation_set=bool(
            run and stored_results.overlaps_validation_set(run, evaluation)
        ),
        adapter=stored_results.with_stored_drift(evaluation, run) if run else evaluation,
        usage=dataset.usage,
        example=build_generate_flags(dataset.samples, dataset.template, dataset.usage),
    )


def _write_modelfile(result: ExportResult, task: Task | None, file: Path) -> ExportResult:
    """Write an Ollama Modelfile, or return the result with the reason why there is none."""
    if task is None:
        return replace(
            result, no_modelfile_reason="there are no data rows to take the prompt format from"
        )
    gguf_file = gguf_file_name(result.final_attempt.gguf or "")
    samples = [sample for sample in task.dataset.samples if sample.has_prompt_and_answer]
    context_size = max(compute_context_size(task), task.dataset.max_length + task.max_tokens)
    try:
        text = render_modelfile(
            gguf_file, task.dataset.template, result.usage, samples, context_size
        )
    except ModelfileError as error:
        return replace(result, no_modelfile_reason=str(error))
    file.write_text(text, "utf-8")
    return result
