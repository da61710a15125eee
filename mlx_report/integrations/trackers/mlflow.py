"""MLflow, at `MLFLOW_TRACKING_URI` or else in its default store."""

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from mlx_report.integrations.trackers.sdk_helpers import SeriesNames, TemporaryFiles, fingerprinted
from mlx_report.runs.records import Record, RunInfo
from mlx_report.utils.config import flatten_config
from mlx_report.utils.messages import UsageError
from mlx_report.utils.system.secrets import Masker
from mlx_report.utils.training_callback import Status

_ID_TAG = "mlx_report.id"
_STATES = {"running": "RUNNING", "finished": "FINISHED", "stopped": "FINISHED"}
_BATCH = 1000  # the most metrics that a request may have
_EXPERIMENTS_AT_ONCE = 100
_ON_DISK = re.compile(r"(sqlite:///|file://|file:|(?!databricks)(?![\w+.-]+:))(.+)")


class MlflowTracker:
    """Sends numbers in batches and media as artifacts, to the run that is tagged with our id."""

    system_samples = True
    flush_is_durable = True

    def __init__(self) -> None:
        self._uri: str | None = None
        # MLflow reads this at its import and at each call, and would send usage data.
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

    def choose_store(self, earlier: str | None) -> str:
        """Raises UsageError if the run is on a server, which only the user may name."""
        import mlflow

        self._uri = _resolved(mlflow.get_tracking_uri(), mlflow.is_tracking_uri_set(), earlier)
        return Masker().mask_text(self._uri)

    def start(self, info: RunInfo) -> None:
        import mlflow

        self._entities, self._client = mlflow.entities, mlflow.MlflowClient(self._uri)
        self._names = SeriesNames(_clean, mark=" {}")
        self._metrics: list[Any] = []
        self._files = TemporaryFiles()
        run = self._open(info)
        self._id, known = run.info.run_id, run.data.params
        self._client.update_run(self._id, "RUNNING", info.name)
        settings = {
            fingerprinted(_clean(name), name): str(value)[:6000]
            for name, value in flatten_config(info.config).items()
        }
        # A parameter cannot change, so one that a resume has changed is a tag.
        tags = {f"changed/{k}"[:250]: v for k, v in settings.items() if known.get(k, v) != v}
        tags |= {"tags": ", ".join(info.tags)} if info.tags or "tags" in run.data.tags else {}
        tags |= {"mlflow.note.content": info.note[:8000]} if info.note else {}
        self._client.log_batch(
            self._id,
            params=[self._entities.Param(k, v) for k, v in settings.items() if k not in known],
            tags=[self._entities.RunTag(k, v) for k, v in tags.items()],
            synchronous=True,
        )

    def _open(self, info: RunInfo) -> Any:
        """A run that is there already stays in its experiment, whatever the variables say now."""
        run_id = re.sub(r"[^\w-]", "_", info.id)
        ours = f"tags.`{_ID_TAG}` = '{run_id}'"
        page = self._client.search_experiments(max_results=_EXPERIMENTS_AT_ONCE)
        while page:
            if earlier := self._client.search_runs([each.experiment_id for each in page], ours):
                return earlier[0]
            page = page.token and self._client.search_experiments(
                max_results=_EXPERIMENTS_AT_ONCE, page_token=page.token
            )
        return self._client.create_run(self._experiment(info.project), tags={_ID_TAG: run_id})

    def _experiment(self, project: str | None) -> Any:
        if not project and os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return os.environ["MLFLOW_EXPERIMENT_ID"]
        name = project or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name)

    def write(self, record: Record) -> None:
        moment = int(record.time * 1000)
        for key, value in record.values.items():
            metric = self._entities.Metric(self._names.get(key), float(value), moment, record.step)
            self._metrics.append(metric)
        for key, media in record.media.items():
            path = self._files.write(media, f"{record.step:07}")  # in a folder for each key
            self._client.log_artifact(self._id, path, self._names.get(key, media.kind))
        self._files.clear()
        if len(self._metrics) >= _BATCH:
            self.flush()

    def flush(self) -> None:
        metrics, self._metrics = self._metrics, []
        if metrics:
            self._client.log_batch(self._id, metrics=metrics, synchronous=True)

    def finish(self, status: Status) -> None:
        state = _STATES.get(status, "KILLED" if status == "interrupted" else "FAILED")
        self._client.set_tag(self._id, "outcome", status, synchronous=True)
        self._client.set_terminated(self._id, state)


def _resolved(uri: str, is_given: bool, earlier: str | None) -> str:
    """A store on disk is otherwise found from the working directory, which changes."""
    first = _ON_DISK.fullmatch(earlier or "")
    if earlier and not first and not is_given:
        raise UsageError(f"the run went to {earlier}. Set MLFLOW_TRACKING_URI to go on there")
    now = _ON_DISK.fullmatch(uri)
    if now is None:
        return uri
    scheme, path = now[1], Path(now[2])
    if first and Path(unquote(first[2])).exists():
        is_the_same_name = not path.is_absolute() and Path(first[2]).name == path.name
        if not is_given or (is_the_same_name and not path.exists()):
            return first[0]
    return f"{scheme}{path.resolve()}"


def _clean(key: str) -> str:
    """MLflow's keys are paths, of few characters."""
    name = re.sub(r"[^\w. /:-]", "_", key[:200])
    return "/".join(part.strip(".") or "_" for part in name.split("/"))
