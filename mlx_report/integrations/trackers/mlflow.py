"""Send runs to MLflow, at `MLFLOW_TRACKING_URI` or else in its default store.

The experiment is the run's project, or else `MLFLOW_EXPERIMENT_ID`, `MLFLOW_EXPERIMENT_NAME` or
`Default`. Media become artifacts, with one file for each step. MLflow stores an infinity as the
largest float.
"""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from mlx_report.integrations.trackers.sdk_helpers import (
    SeriesNames,
    TemporaryFiles,
    add_hash_if_changed,
)
from mlx_report.runs.records import Record, RunInfo
from mlx_report.utils.config import flatten_config
from mlx_report.utils.messages import UsageError
from mlx_report.utils.system.secrets import Masker
from mlx_report.utils.training_callback import Status

_ID_TAG = "mlx_report.id"
_STATES = {
    "running": "RUNNING",
    "finished": "FINISHED",
    "stopped": "FINISHED",
    "interrupted": "KILLED",
}
_MAX_BATCH_SIZE = 1000  # the most metrics that a request may have
_EXPERIMENT_PAGE_SIZE = 100
_LOCAL_STORE_URI = re.compile(r"(sqlite:///|file://|file:|(?!databricks)(?![\w+.-]+:))(.+)")


class MlflowTracker:
    """Sends numbers in batches and media as artifacts, to the run that is tagged with our id."""

    system_samples = True
    flush_is_durable = True

    def __init__(self) -> None:
        """Turn off MLflow's telemetry for this process, unless the user has configured it."""
        self._uri: str | None = None
        # MLflow reads this at its import and at each call, and would send usage data.
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

    def choose_store(self, earlier: str | None) -> str:
        """Choose the tracking URI, and return it with its secrets masked.

        Raises:
            UsageError: The run is on a server, and the user has not set a tracking URI.
        """
        import mlflow

        self._uri = _resolve_tracking_uri(
            mlflow.get_tracking_uri(), earlier, is_set_by_user=mlflow.is_tracking_uri_set()
        )
        return Masker().mask_text(self._uri)

    def start(self, info: RunInfo) -> None:
        import mlflow

        self._entities = mlflow.entities
        self._client = mlflow.MlflowClient(self._uri)
        self._names = SeriesNames(_sanitize_key, suffix_format=" {}")
        self._metrics: list[Any] = []
        self._files = TemporaryFiles()
        run = self._find_or_create_run(info)
        self._run_id = run.info.run_id
        self._client.update_run(self._run_id, "RUNNING", info.name)
        self._info = info
        self._log_params_and_tags(info, run)

    def update_config(self, settings: dict[str, Any]) -> None:
        """Log settings as further parameters."""
        info = dataclasses.replace(self._info, config=settings)
        self._log_params_and_tags(info, self._client.get_run(self._run_id))

    def _log_params_and_tags(self, info: RunInfo, run: Any) -> None:
        """Log the config as parameters, and the run's labels as tags."""
        settings = {
            add_hash_if_changed(_sanitize_key(name), name): str(value)[:6000]
            for name, value in flatten_config(info.config).items()
        }
        params = []
        tags = {}
        for name, value in settings.items():
            if name not in run.data.params:
                params.append(self._entities.Param(name, value))
            elif run.data.params[name] != value:
                # A parameter cannot change, so a value that a resume has changed becomes a tag.
                tags[f"changed/{name}"[:250]] = value
        if info.tags or "tags" in run.data.tags:
            tags["tags"] = ", ".join(info.tags)
        if info.group:
            tags["group"] = info.group
        if info.job_type:
            tags["job_type"] = info.job_type
        if info.note:
            tags["mlflow.note.content"] = info.note[:8000]
        run_tags = [self._entities.RunTag(name, value) for name, value in tags.items()]
        self._client.log_batch(self._run_id, params=params, tags=run_tags, synchronous=True)

    def _find_or_create_run(self, info: RunInfo) -> Any:
        """Return the MLflow run that is tagged with our id, and create it if there is none.

        An existing run stays in its experiment, whatever the environment variables say now.
        """
        run_id = re.sub(r"[^\w-]", "_", info.id)
        query = f"tags.`{_ID_TAG}` = '{run_id}'"
        page = self._client.search_experiments(max_results=_EXPERIMENT_PAGE_SIZE)
        while page:
            experiment_ids = [experiment.experiment_id for experiment in page]
            runs = self._client.search_runs(experiment_ids, query)
            if runs:
                return runs[0]
            if not page.token:
                break
            page = self._client.search_experiments(
                max_results=_EXPERIMENT_PAGE_SIZE, page_token=page.token
            )
        experiment_id = self._find_or_create_experiment(info.project)
        return self._client.create_run(experiment_id, tags={_ID_TAG: run_id})

    def _find_or_create_experiment(self, project: str | None) -> Any:
        """Return the id of the experiment that the project, or else the environment, names."""
        if not project and os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return os.environ["MLFLOW_EXPERIMENT_ID"]
        name = project or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        experiment = self._client.get_experiment_by_name(name)
        if experiment:
            return experiment.experiment_id
        return self._client.create_experiment(name)

    def write(self, record: Record) -> None:
        milliseconds = int(record.time * 1000)
        for key, value in record.values.items():
            metric = self._entities.Metric(
                self._names.get(key), float(value), milliseconds, record.step
            )
            self._metrics.append(metric)
        for key, media in record.media.items():
            path = self._files.write(media, f"{record.step:07}")  # in a folder for each key
            self._client.log_artifact(self._run_id, path, self._names.get(key, media.kind))
        self._files.clear()
        if len(self._metrics) >= _MAX_BATCH_SIZE:
            self.flush()

    def flush(self) -> None:
        metrics = self._metrics
        self._metrics = []
        if metrics:
            self._client.log_batch(self._run_id, metrics=metrics, synchronous=True)

    def finish(self, status: Status) -> None:
        """Set the run's final status. Pending records are sent by `flush`, which comes first."""
        state = _STATES.get(status, "FAILED")
        self._client.set_tag(self._run_id, "outcome", status, synchronous=True)
        self._client.set_terminated(self._run_id, state)


def _resolve_tracking_uri(uri: str, earlier: str | None, *, is_set_by_user: bool) -> str:
    """Return the URI to use, preferring the local store that already has the run.

    A local path is made absolute, since the working directory can change between commands.

    Args:
        uri: MLflow's current tracking URI.
        earlier: The URI that the run was first sent to, if any.
    """
    earlier_match = _LOCAL_STORE_URI.fullmatch(earlier or "")
    if earlier and not earlier_match and not is_set_by_user:
        raise UsageError(
            f"this run was logged to {earlier}. Set MLFLOW_TRACKING_URI to continue logging there"
        )
    match = _LOCAL_STORE_URI.fullmatch(uri)
    if match is None:
        return uri
    scheme = match[1]
    path = Path(match[2])
    if earlier_match and Path(unquote(earlier_match[2])).exists():
        has_same_name = not path.is_absolute() and Path(earlier_match[2]).name == path.name
        if not is_set_by_user or (has_same_name and not path.exists()):
            return earlier_match[0]
    return f"{scheme}{path.resolve()}"


def _sanitize_key(key: str) -> str:
    """Return a key that MLflow accepts: a relative path, made of a limited set of characters."""
    name = re.sub(r"[^\w. /:-]", "_", key[:200])
    return "/".join(part.strip(".") or "_" for part in name.split("/"))
