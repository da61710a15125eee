"""Running an evaluation: each base model, and then its adapters, one in memory at a time."""

import contextlib
import shlex
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mlx_report.analysis import stored_results
from mlx_report.analysis.ranking import Ranking
from mlx_report.analysis.run_ranking import rank_evaluations
from mlx_report.analysis.verdict import Evaluation
from mlx_report.data.trained_rows import load_trained_rows
from mlx_report.evaluation import drift
from mlx_report.evaluation.corrected_rows import use_corrected_rows
from mlx_report.evaluation.datasets import Selection
from mlx_report.evaluation.models import LoadedMLXModel, LoadedModel, load_mlx_model
from mlx_report.evaluation.pipeline import ScorerError, make_storable, predict, score
from mlx_report.evaluation.retention import (
    make_general_task,
    make_regression_task,
    predict_retention,
    score_retention,
)
from mlx_report.evaluation.scorers import AUTOMATIC, Scorer
from mlx_report.evaluation.tasks import ScoringConfig, Task
from mlx_report.evaluation.vision import load_vision_model
from mlx_report.runs.results import Drift, ExampleLoss, Losses
from mlx_report.runs.weights import Weights, find_starting_weights
from mlx_report.utils.config import hash_json
from mlx_report.utils.messages import UsageError, warn
from mlx_report.utils.metrics import NLL
from mlx_report.utils.training_config import REWARD_SCORER, Role, TrainingConfig


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    """The flags of `mlx_report eval`.

    Attributes:
        settings: Training settings that override the recorded ones, unless they are None.
        generates: Whether to generate and score answers. With None, do so if rows have prompts.
        general: Whether to ask the built-in general questions, if answers are generated.
        regression: A file of rows on which a model must be no worse than its base.
    """

    settings: dict[str, Any] = field(default_factory=dict)
    rows: Selection = field(default_factory=Selection)
    generates: bool | None = None
    scorer: str | Scorer | None = None
    max_tokens: int | None = None
    group_by: str | None = None
    general: bool = True
    regression: str | None = None
    drift_prompts: list[str] = field(default_factory=list)
    drift_source: str = ""
    trust_remote_code: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelResult:
    """How one model did. A base model has no `adapter`, and is compared with itself.

    Attributes:
        base: The name of an adapter's base; for a base, its model and how it is scored.
        loss_scale: Losses are comparable only between results in which this is equal.
        is_as_trained: The adapter was evaluated on the same base model that it was trained on.
        references: A base's answers to the drift prompts.
        retention_tasks: The general and regression tasks, by their field in `Evaluation`.
    """

    name: str
    path: str
    task: Task
    evaluation: Evaluation
    base: str
    loss_scale: Hashable
    adapter: Weights | None = None
    is_as_trained: bool = True
    references: list[drift.DriftReference] = field(default_factory=list)
    retention_tasks: dict[str, Task] = field(default_factory=dict)

    @property
    def losses(self) -> list[ExampleLoss]:
        return self.evaluation.losses.tuned if self.evaluation.losses else []


class Evaluator:
    """Evaluates adapters with the same settings, on rows that none of them was trained on.

    Raises:
        UsageError: A setting, a model or the data cannot be used, or the scorer always fails.
    """

    def __init__(self, adapters: list[Weights], options: EvalOptions) -> None:
        self._options = options
        self.configs = {adapter: resolve_config(adapter, adapters, options) for adapter in adapters}
        if options.rows.data is None:
            self.configs = use_corrected_rows(self.configs, options.rows)
        self._scoring = _resolve_scoring(list(self.configs.values()), options)
        self.trained = load_trained_rows(adapters, options.rows.data)
        self._bases: dict[str, ModelResult] = {}  # by their settings and starting weights

    def results(self) -> Iterator[ModelResult]:
        """Yield the base models' results, and then each adapter's as soon as it is complete."""
        bases = [self._get_base_result(adapter) for adapter in self.configs]
        yield from {base.name: base for base in bases}.values()
        failures = 0
        for adapter, base in zip(self.configs, bases, strict=True):
            try:
                yield self._evaluate_adapter(adapter, base)
            except ScorerError as error:
                failures += 1
                if failures == len(bases):
                    raise
                warn(f"{adapter.name} is not ranked: {error}")

    def task_for(self, model: LoadedModel, training_config: TrainingConfig) -> Task:
        """Read the held-out rows in the form that a model takes."""
        return Task(
            model.dataset(training_config, self._options.rows, self.trained.tables), self._scoring
        )

    def _load(
        self, name: str, training_config: TrainingConfig, weights: Weights | None
    ) -> contextlib.AbstractContextManager[LoadedModel]:
        trusted = self._options.trust_remote_code
        if training_config.training_mode == "pictures":
            if self._options.drift_prompts:
                raise UsageError("--drift supports only language models, not mlx-vlm models")
            return load_vision_model(name, training_config, weights, trusted=trusted)
        if weights is not None and weights.is_whole_model:
            return load_mlx_model(name, str(weights.file), None, trusted=trusted)
        return load_mlx_model(name, training_config.model, weights, trusted=trusted)

    def _get_base_result(self, adapter: Weights) -> ModelResult:
        """Evaluate the model that an adapter's training began from, once for all adapters."""
        training_config = self.configs[adapter]
        start = find_starting_weights(adapter)
        start_checksum = start.checksum if start else None
        key = hash_json([training_config.values_with_role(Role.EXAMPLES), start_checksum])
        if key not in self._bases:
            start_file = str(start.file) if start else None
            training_config = training_config.with_changes(resume_adapter_file=start_file)
            self._bases[key] = self._evaluate_base(training_config, start)
        return self._bases[key]

    def _evaluate_base(self, training_config: TrainingConfig, start: Weights | None) -> ModelResult:
        earlier = list({base.name: base for base in self._bases.values()}.values())
        name = f"base {len(earlier) + 1}" if earlier else "base"
        references = []
        with self._load(name, training_config, start) as model:
            task = self.task_for(model, training_config)
            if earlier:
                _check_same_rows(task, earlier[0].task)
            else:
                _check_questions(task, self._options)
            retention_tasks = self._make_retention_tasks(model, training_config)
            predictions = predict(task, model, "few_shot", "shuffled")
            retention = _evaluate_retention(retention_tasks, model, None)
            if self._options.drift_prompts and isinstance(model, LoadedMLXModel):
                references = drift.record_references(model, self._options.drift_prompts, task)
        evaluation = replace(
            score(task, predictions, None, model.fingerprint, name=name), **retention
        )
        loss_scale = (model.fingerprint.base, evaluation.measure(NLL).scale)
        for base in earlier:  # Different settings can give the same base model and losses.
            if base.loss_scale == loss_scale and base.losses == predictions.losses:
                return base
        description = training_config.model
        if start:
            description += f" with {training_config.resume_adapter_file}"
        masking = "prompts masked" if task.dataset.is_masked else "prompts included"
        return ModelResult(
            name=name,
            path=training_config.model,
            task=task,
            evaluation=evaluation,
            base=f"{description}, {masking}, up to {task.dataset.max_length:,} tokens",
            loss_scale=loss_scale,
            references=references,
            retention_tasks=retention_tasks,
        )

    def _make_retention_tasks(
        self, model: LoadedModel, training_config: TrainingConfig
    ) -> dict[str, Task]:
        """Read the general questions and the regression rows, in the form that a model takes."""
        options = self._options
        if not isinstance(model, LoadedMLXModel):
            if options.regression:
                raise UsageError("--regression supports only language models, not mlx-vlm models")
            return {}
        tasks = {}
        if options.general and options.generates is not False:
            general = make_general_task(model, self.trained.tables)
            if general is not None:
                tasks["general"] = general
        if options.regression:
            rows = Selection(data=options.regression, examples=options.rows.examples)
            tasks["regression"] = make_regression_task(
                model, training_config, rows, self.trained.tables
            )
        return tasks

    def _evaluate_adapter(self, adapter: Weights, base: ModelResult) -> ModelResult:
        training_config = self.configs[adapter]
        prompt_drifts = []
        with self._load(adapter.name, training_config, adapter) as model:
            task = self.task_for(model, training_config) if adapter.is_whole_model else base.task
            predictions = predict(task, model, "shuffled")
            retention = {}
            if not predictions.has_diverged:
                tasks = base.retention_tasks
                if adapter.is_whole_model:
                    tasks = self._make_retention_tasks(model, training_config)
                retention = _evaluate_retention(tasks, model, base.evaluation)
            if predictions.has_diverged:
                warn(f"the loss of {adapter.name} is not finite, so its weights are unusable")
            elif base.references and isinstance(model, LoadedMLXModel):
                losses = Losses("", predictions.losses, base.losses)
                if losses.has_same_tokenization:
                    prompt_drifts = drift.measure_drift(model, base.references)
        if model.mismatches:
            parts = " and ".join(model.mismatches)
            trained_on = f"the base model that {adapter.name} was trained on"
            warn(f"{training_config.model} differs in its {parts} from {trained_on}")
        start = adapter.training_config.resume_adapter_file
        has_lost_start = bool(start) and not base.task.dataset.setup.starts_from_adapter
        if has_lost_start:
            warn(
                f"{adapter.name} started from {start}, which has since changed; comparing with "
                "the base model alone instead"
            )
        evaluation = score(task, predictions, base.evaluation, model.fingerprint, name=adapter.name)
        candidates = len(self.configs) * stored_results.count_checkpoint_candidates(
            adapter, evaluation
        )
        evaluation = replace(evaluation.as_best_of(candidates), step=adapter.step, **retention)
        if prompt_drifts:
            measured_drift = Drift(self._options.drift_source, prompt_drifts, model.fingerprint)
            evaluation = replace(evaluation, drift=make_storable(measured_drift))
        return ModelResult(
            name=adapter.name,
            path=str(adapter.path),
            task=task,
            evaluation=evaluation,
            base=base.name,
            loss_scale=base.loss_scale,
            adapter=adapter,
            retention_tasks=base.retention_tasks,
            is_as_trained=not model.mismatches and not has_lost_start,
        )


def _evaluate_retention(
    tasks: dict[str, Task], model: LoadedModel, base: Evaluation | None
) -> dict[str, Any]:
    """Return a model's results on each task, by field of `Evaluation`. `base` may be None."""
    return {
        name: score_retention(task, predict_retention(task, model), getattr(base, name, None))
        for name, task in tasks.items()
        if base is None or getattr(base, name) is not None
    }


def rank_results(results: Sequence[ModelResult]) -> Ranking[ModelResult]:
    """Rank the fine-tuned models. Scores are comparable across base models, but losses are not."""
    tuned = {result.adapter: result for result in results if result.adapter}
    ranking = rank_evaluations({weights: result.evaluation for weights, result in tuned.items()})
    order = [tuned[weights] for weights in ranking.order]
    if order[0].evaluation.task is None and len({result.loss_scale for result in order}) > 1:
        return Ranking("not_comparable", order)
    return Ranking(ranking.outcome, order)


def resolve_config(
    adapter: Weights, adapters: list[Weights], options: EvalOptions
) -> TrainingConfig:
    """Return an adapter's settings. A whole model borrows what it lacks from the other adapters."""
    overrides = {name: value for name, value in options.settings.items() if value is not None}
    values = adapter.training_config.values | overrides
    others = [
        other.training_config.values | values for other in adapters if not other.is_whole_model
    ]
    if adapter.is_whole_model and others:
        if len({(other.get("model"), other.get("mask_prompt")) for other in others}) > 1:
            raise UsageError(
                f"the adapters listed with {adapter.path} differ in base model or prompt masking. "
                "Pass --model and either --mask-prompt or --no-mask-prompt, or list fewer adapters"
            )
        values = others[0]
    training_config = adapter.training_config.from_values(values)
    if not training_config.model:
        raise UsageError(f"{adapter.path} does not record its base model. Pass --model")
    return training_config


def _resolve_scoring(configs: list[TrainingConfig], options: EvalOptions) -> ScoringConfig:
    """Choose the scoring settings from the flags, and from those that all the runs share.

    A stored setting never causes a Python file to be run: the user has to name it again.
    """
    shared = {
        name: value
        for name, value in configs[0].values.items()
        if all(training_config.values.get(name) == value for training_config in configs)
    }
    training_config = TrainingConfig.from_values(shared)
    if options.generates is False:
        return ScoringConfig.from_training_config(training_config, None)
    if options.scorer is None and training_config.custom_scorer:
        scorer = shlex.quote(training_config.custom_scorer)
        raise UsageError(
            "this run used a custom scorer, and a Python file is run only if you name it. Pass "
            f"--scorer {scorer}, or --scorer auto for a built-in scorer"
        )
    default = REWARD_SCORER if training_config.training_mode == "reward" else AUTOMATIC
    scoring = ScoringConfig.from_training_config(
        training_config, options.scorer or training_config.scorer or default, options.max_tokens
    )
    return replace(scoring, group_by=options.group_by)


def _check_questions(task: Task, options: EvalOptions) -> None:
    """Refuse to score rows that have no prompts, and warn if answers exceed the token limit."""
    if not task.questions and (options.generates or options.scorer or options.group_by):
        if task.dataset.training_mode == "pairs":
            raise UsageError(
                "to score generated answers against the chosen answers, pass a --scorer such as "
                "chrf"
            )
        raise UsageError(
            f"scoring the task needs prompts and answers, and {task.dataset.source.name} has "
            "none. For text rows, pass --answer-after TEXT to mark where the answer begins"
        )
    columns = {name: None for sample in task.dataset.samples for name in sample.record}
    if options.group_by is not None and options.group_by not in columns:
        raise UsageError(
            f"{task.dataset.source.name} has no column {options.group_by!r} to group by. It has: "
            f"{', '.join(columns)}"
        )
    longest = task.longest_answer
    if longest > task.max_tokens:
        warn(
            f"expected answers have up to {longest:,} tokens, but generation stops after "
            f"{task.max_tokens:,}. Raise --max-tokens"
        )


def _check_same_rows(task: Task, first: Task) -> None:
    """Refuse different data. A lower length limit may only leave some rows out."""
    ids = {sample.id for sample in task.dataset.samples}
    first_ids = {sample.id for sample in first.dataset.samples}
    if not (ids <= first_ids or first_ids <= ids):
        raise UsageError(
            f"these adapters have different held-out data, {first.dataset.source.name} and "
            f"{task.dataset.source.name}. Choose one with --data"
        )
