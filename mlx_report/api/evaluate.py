"""`evaluate`: weights at their task, against their controls."""

import contextlib
import os
from dataclasses import dataclass, replace
from typing import Any, Unpack

from mlx_report.analysis.verdict import Outcome, Verdict
from mlx_report.api.eval_options import Examining, flags_from, options_from
from mlx_report.api.results import CommandResult, PathLike, to_path_string
from mlx_report.callbacks.delivery.sync import sync_new_records
from mlx_report.evaluation.checkpoints import find_adapters, snapshot_weights
from mlx_report.evaluation.drift import read_prompts
from mlx_report.evaluation.endpoint import EndpointModel, EndpointResult, compare_served
from mlx_report.evaluation.evaluator import Evaluator, ModelResult, rank_results
from mlx_report.evaluation.storing import store_result
from mlx_report.integrations.openai_server import API_KEY_VARIABLE, Endpoint, ServerResponseError
from mlx_report.integrations.trackers.registry import resolve_trackers
from mlx_report.runs.run import StoredRun
from mlx_report.utils.messages import UsageError, warn
from mlx_report.utils.system.mac import keep_awake
from mlx_report.views import evaluation as view
from mlx_report.views import served as served_view
from mlx_report.views.page import refresh_page


@dataclass(frozen=True, repr=False)
class Evaluated(CommandResult):
    """Of the weights that lead, if they can be ranked. `served` is for an `endpoint`."""

    path: str | None
    verdict: Verdict | None
    figures: dict[str, float]
    served: EndpointResult | None
    _results: list[ModelResult]
    _flags: list[str]

    @property
    def outcome(self) -> Outcome | None:
        """That of the verdict, if there is one."""
        return self.verdict.outcome if self.verdict else None

    def show(self) -> None:
        if self.served:
            served_view.show_served(self.served, self._results[-1])
        else:
            view.show_evaluation(self._results, self._flags)

    def as_json(self) -> dict[str, Any]:
        served = self.served and served_view.as_json(self.served)
        return view.as_json(self._results) | {"served": served}


@keep_awake()
def evaluate(
    *paths: PathLike | StoredRun,
    numbered: bool = False,
    drift: bool | PathLike = False,
    endpoint: str | None = None,
    served_model: str | None = None,
    report_to: str | None = None,
    **eval_options: Unpack[Examining],
) -> Evaluated:
    """Score weights as `mlx_report eval` does, and keep the results with their runs.

    Raises:
        UsageError: A setting, a model or the data cannot be used, or the scorer fails.
    """
    resolve_trackers(report_to)
    options, file = (
        options_from(eval_options),
        None if isinstance(drift, bool) else os.fspath(drift),
    )
    if drift:
        source = f"prompts from {file}" if file else "everyday prompts"
        options = replace(options, drift_prompts=read_prompts(file), drift_source=source)
    server = _server(endpoint, served_model, options.generates)
    names, results, runs = list(map(to_path_string, paths)) or ["."], [], set()
    with snapshot_weights(lambda: find_adapters(names, numbered=numbered)) as adapters:
        if server and adapters[1:]:
            raise UsageError(f"--endpoint is compared with one adapter, and not {len(adapters)}")
        evaluator = Evaluator(adapters, options)
        if (
            not evaluator.trained.is_on_record
            and adapters[0].training_config.training_mode != "pictures"
        ):
            warn("no record shows that these rows were held out when the weights were trained")
        for result in evaluator.results():
            results.append(result)
            if run := store_result(result):
                runs.add(run.path.resolve())
    for run in map(StoredRun, sorted(runs)):
        refresh_page(run.path)
        for line in sync_new_records(run, report_to):
            warn(f"{run.name}: {line}")
    ranking, flags = rank_results(results), flags_from(eval_options)
    if ranking.outcome == "not_comparable":
        return Evaluated(None, None, {}, None, results, flags)
    leader = ranking.order[0]
    served = compare_served(server, leader.task, leader.evaluation) if server else None
    figures = {metric.key: value for metric, value in leader.evaluation.metric_means().items()}
    return Evaluated(leader.path, leader.evaluation.verdict, figures, served, results, flags)


def _server(url: str | None, model: str | None, generates: bool | None) -> EndpointModel | None:
    """One that cannot be reached is refused now, and not after the adapter's turn."""
    if url is None:
        if model:
            raise UsageError("--served-model needs --endpoint URL")
        return None
    if generates is False:
        raise UsageError("--endpoint compares answers, and --no-generate asks for none")
    endpoint = Endpoint(url, os.environ.get(API_KEY_VARIABLE, "").strip())
    with contextlib.suppress(ServerResponseError):  # Not every server lists its models.
        endpoint.request_json(f"{endpoint.root}/models")
    return EndpointModel(endpoint, model)
