"""`evaluate()`: score trained weights on held-out data, against their baselines."""

import contextlib
import os
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

from mlx_report.analysis.verdict import Outcome, Verdict
from mlx_report.api.eval_flags import EvalKeywords
from mlx_report.api.eval_options import format_eval_flags, parse_eval_options
from mlx_report.api.results import CommandResult, PathLike, to_path_string
from mlx_report.callbacks.delivery.sync import sync_new_records
from mlx_report.evaluation.checkpoints import find_weights_to_evaluate, snapshot_weights
from mlx_report.evaluation.drift import read_prompts
from mlx_report.evaluation.endpoint import EndpointModel, EndpointResult, compare_served
from mlx_report.evaluation.evaluator import EvalOptions, Evaluator, ModelResult, rank_results
from mlx_report.evaluation.storing import store_result, store_review
from mlx_report.evaluation.training_review import Suspect, TrainingReview, review_training_rows
from mlx_report.integrations.mlx_lm import compatibility
from mlx_report.integrations.openai_server import API_KEY_VARIABLE, Endpoint, ServerResponseError
from mlx_report.integrations.trackers.registry import resolve_trackers
from mlx_report.runs.run import StoredRun
from mlx_report.runs.weights import Weights
from mlx_report.utils.messages import UsageError, warn
from mlx_report.utils.system.mac import keep_awake
from mlx_report.utils.training_config import to_flag
from mlx_report.views import endpoint as served_view
from mlx_report.views import evaluation as view
from mlx_report.views import training_review as review_view
from mlx_report.views.page import refresh_page


@dataclass(frozen=True, repr=False)
class Evaluated(CommandResult):
    """The result of `evaluate()`. Its fields are empty if the weights cannot be ranked.

    Attributes:
        path: The path of the best weights among those evaluated.
        verdict: How they compare with their baselines.
        figures: Their metrics, by key.
        served: The results of the server at `endpoint`, if one was given.
    """

    path: str | None
    verdict: Verdict | None
    figures: dict[str, float]
    served: EndpointResult | None
    _results: list[ModelResult]
    _flags: list[str]
    _reviews: list[TrainingReview] = field(default_factory=list)

    @property
    def outcome(self) -> Outcome | None:
        """The verdict's outcome, if there is one."""
        return self.verdict.outcome if self.verdict else None

    @property
    def suspects(self) -> list[Suspect]:
        """With `split="train"`, the first model's training rows that may be mislabelled."""
        return self._reviews[0].suspects if self._reviews else []

    def show(self) -> None:
        """Print the comparison with the endpoint if there is one, and otherwise the evaluation."""
        if self._reviews:
            review_view.show_reviews(self._reviews)
        elif self.served:
            served_view.show_served(self.served, self._results[-1])
        else:
            view.show_evaluation(self._results, self._flags)

    def as_json(self) -> dict[str, Any]:
        if self._reviews:
            return review_view.as_json(self._reviews)
        served = served_view.as_json(self.served) if self.served else None
        return view.as_json(self._results) | {"served": served}


@keep_awake()
def evaluate(
    *paths: PathLike | StoredRun,
    numbered: bool = False,
    drift: bool | PathLike = False,
    endpoint: str | None = None,
    served_model: str | None = None,
    report_to: str | None = None,
    **eval_options: Unpack[EvalKeywords],
) -> Evaluated:
    """Score weights as `mlx_report eval` does, and keep the results with their runs.

    Args:
        paths: Runs, adapter folders, their parent folders, or full models. The default is ".".
        numbered: Also evaluate the intermediate checkpoints.
        drift: Also measure the KL divergence from the base model: on built-in everyday prompts,
            or on those in this file.
        endpoint: The URL of an OpenAI-compatible server, to check that it serves the fine-tune.
        served_model: The model's name on that server.
        report_to: The trackers to send the results to. The default is each run's own.
        eval_options: The other flags of `mlx_report eval`. `scorer` may be a function.

    Raises:
        UsageError: A setting, a model or the data cannot be used, or the scorer fails.
    """
    compatibility.require(compatibility.EVALUATION)
    resolve_trackers(report_to)  # An unknown name fails before any model loads.
    options = parse_eval_options(eval_options)
    if drift:
        file = None if isinstance(drift, bool) else os.fspath(drift)
        source = f"prompts from {file}" if file else "everyday prompts"
        options = replace(options, drift_prompts=read_prompts(file), drift_source=source)
    names = [to_path_string(path) for path in paths] or ["."]
    if options.rows.split == "train":
        others = {"numbered": numbered, "drift": drift, "endpoint": endpoint, **eval_options}
        return _review_training_rows(names, options, others)
    server = _connect(endpoint, served_model, options)
    if server:
        options = replace(options, general=False)  # Only the comparison with the server is shown.
    with snapshot_weights(lambda: find_weights_to_evaluate(names, numbered=numbered)) as adapters:
        if server and len(adapters) > 1:
            raise UsageError(
                f"--endpoint needs exactly one adapter to compare with, but found {len(adapters)}"
            )
        results = _evaluate_and_store(adapters, options, report_to)

    flags = format_eval_flags(eval_options)
    ranking = rank_results(results)
    if ranking.outcome == "not_comparable":
        return Evaluated(
            path=None, verdict=None, figures={}, served=None, _results=results, _flags=flags
        )
    best = ranking.order[0]
    return Evaluated(
        path=best.path,
        verdict=best.evaluation.verdict,
        figures={metric.key: mean for metric, mean in best.evaluation.metric_means().items()},
        served=compare_served(server, best.task, best.evaluation) if server else None,
        _results=results,
        _flags=flags,
    )


def _review_training_rows(
    paths: list[str], options: EvalOptions, keywords: dict[str, Any]
) -> Evaluated:
    """Score the training rows. Store only the suspect ones, and leave the verdict unchanged."""
    for name in ("numbered", "drift", "endpoint", "scorer", "group_by", "regression"):
        if keywords.get(name):
            raise UsageError(
                f"--split train only reviews the training rows. Remove {to_flag(name)}"
            )
    with snapshot_weights(lambda: find_weights_to_evaluate(paths)) as adapters:
        reviews = [review_training_rows(adapter, adapters, options) for adapter in adapters]
    for adapter, review in zip(adapters, reviews, strict=True):
        if adapter.run is not None:
            store_review(review, adapter.run, adapter.step)
            refresh_page(adapter.run.path)
    return Evaluated(
        path=reviews[0].path,
        verdict=None,
        figures={},
        served=None,
        _results=[],
        _flags=[],
        _reviews=reviews,
    )


def _evaluate_and_store(
    adapters: list[Weights], options: EvalOptions, report_to: str | None
) -> list[ModelResult]:
    """Evaluate the adapters, store each result with its run, and update pages and trackers."""
    evaluator = Evaluator(adapters, options)
    is_vision = adapters[0].training_config.training_mode == "pictures"
    if not evaluator.trained.is_on_record and not is_vision:
        warn("the training rows were not recorded, so leaks cannot be ruled out")
    results = []
    updated_runs = set()
    for result in evaluator.results():
        results.append(result)
        run = store_result(result)
        if run:
            updated_runs.add(run.path.resolve())
    for run in map(StoredRun, sorted(updated_runs)):
        refresh_page(run.path)
        for line in sync_new_records(run, report_to):
            warn(f"{run.name}: {line}")
    return results


def _connect(url: str | None, model: str | None, options: EvalOptions) -> EndpointModel | None:
    """Check the endpoint's flags and that it can be reached, before any model loads.

    Its API key is read from the environment. Returns None if there is no `url`.
    """
    if url is None:
        if model:
            raise UsageError("--served-model needs --endpoint URL")
        return None
    if options.generates is False:
        raise UsageError("--endpoint needs generated answers. Remove --no-generate")
    endpoint = Endpoint(url, os.environ.get(API_KEY_VARIABLE, "").strip())
    with contextlib.suppress(ServerResponseError):  # Not every server lists its models.
        endpoint.request_json(f"{endpoint.root}/models")
    return EndpointModel(endpoint, model)
