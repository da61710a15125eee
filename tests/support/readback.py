"""What each SDK wrote, as `{key: [(step, value), ...]}` in the order written."""

import contextlib
import json
import os
import sqlite3
import struct
from collections import defaultdict
from pathlib import Path

_BLOCK = 32768


def _read_payloads(path):
    """Yield a file's records. Both offline formats are LevelDB logs behind a 7-byte header."""
    data = path.read_bytes()
    offset = 7
    parts = b""
    while True:
        if _BLOCK - offset % _BLOCK < 7:
            offset += _BLOCK - offset % _BLOCK
        if offset + 7 > len(data):
            return
        _, length, kind = struct.unpack_from("<IHB", data, offset)
        if offset + 7 + length > len(data):
            return
        parts += data[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if kind in (1, 4):  # whole, or the last part
            yield parts
            parts = b""


def _read_records(folder, suffix, record_type, kind):
    for path in sorted({path.resolve() for path in Path(folder).rglob(f"*.{suffix}")}):
        if path.is_file():
            records = map(record_type.FromString, _read_payloads(path))
            yield from (getattr(record, kind) for record in records if record.HasField(kind))


def wandb_records(folder, kind):
    from wandb.proto.wandb_internal_pb2 import Record

    return list(_read_records(folder, "wandb", Record, kind))


def swanlab_records(folder, kind):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record

    return list(_read_records(folder, "swanlab", Record, kind))


def wandb_rows(folder):
    return [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row.item}
        for row in wandb_records(folder, "history")
    ]


def wandb(folder):
    points = defaultdict(list)
    for row in wandb_rows(folder):
        for key, value in row.items():
            if "iteration" in row and key not in ("iteration", "_step", "_runtime", "_timestamp"):
                points[key].append((row["iteration"], value))
    return dict(points)


def swanlab(folder):
    points = defaultdict(list)
    for scalar in swanlab_records(folder, "scalar"):
        if not scalar.key.startswith(("__swanlab__", "system/")):
            points[scalar.key].append((scalar.step, scalar.value.number))
    return dict(points)


def tensorboard_events(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (events,) = Path(folder).rglob("tensorboard")
    everything = dict.fromkeys(("scalars", "images", "histograms", "tensors"), 0)
    return EventAccumulator(str(events), size_guidance=everything).Reload()


def tensorboard(folder):
    events = tensorboard_events(folder)
    tags = [tag for tag in events.Tags()["scalars"] if not tag.startswith(("system/", "best/"))]
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in tags}


def wandb_summary(folder):
    updates = (item for record in wandb_records(folder, "summary") for item in record.update)
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in updates}


def swanlab_config(folder):
    import yaml

    path = max(Path(folder).rglob("swanlog/run-*/files/config.yaml"), key=os.path.getmtime)
    return {key: entry["value"] for key, entry in yaml.safe_load(path.read_text()).items()}


def tensorboard_hparams(folder):
    """Return the hparams and metrics of the only row of the HParams tab, as its server has them."""
    from tensorboard import context
    from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
    from tensorboard.plugins import base_plugin
    from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

    multiplexer = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(folder))
    provider = data_provider.MultiplexerDataProvider(multiplexer.Reload(), str(folder))
    backend = backend_context.Context(base_plugin.TBContext(data_provider=provider))
    request = api_pb2.ListSessionGroupsRequest(
        allowed_statuses=api_pb2.Status.values(), slice_size=10
    )
    handler = list_session_groups.Handler(context.RequestContext(), backend, "", request)
    (row,) = handler.run().session_groups
    hparams = {
        name: getattr(value, value.WhichOneof("kind")) for name, value in row.hparams.items()
    }
    return hparams | {metric.name.tag: metric.value for metric in row.metric_values}


def journal(run):
    keys = [key for key in run.keys() if not key.startswith("system/")]
    return {key: list(zip(*(a.tolist() for a in run.series(key)), strict=True)) for key in keys}


def single_precision(points):
    """Round the points' values to float32, as TensorBoard stores them."""
    import numpy as np

    return {key: [(s, float(np.float32(v))) for s, v in series] for key, series in points.items()}


def assert_trackers_match(run, folder):
    expected = journal(run)
    assert expected
    assert tensorboard(run.path) == single_precision(expected)
    assert swanlab(folder) == expected
    assert {key: points for key, points in wandb(folder).items() if key in expected} == expected


def tags(folder):
    """Return the tags that W&B and SwanLab were last given."""
    return {
        "wandb": list(wandb_records(folder, "run")[-1].tags),
        "swanlab": list(swanlab_records(folder, "start")[-1].tags),
    }


def _query(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return database.execute(statement).fetchall()


def mlflow(folder):
    points = defaultdict(list)
    statement = "select key, step, value from metrics where key not like 'system/%' order by rowid"
    for key, step, value in _query(Path(folder, "mlflow.db"), statement):
        points[key].append((step, value))
    return dict(points)


def trackio(folder):
    """Read Trackio's points, with media as their descriptions."""
    points = defaultdict(list)
    (path,) = Path(folder, "trackio-store").glob("*.db")
    for step, row in _query(path, "select step, metrics from metrics order by id"):
        for key, value in json.loads(row).items():
            points[key].append((step, value))
    return dict(points)


def configs(folder):
    """Return the config that each of the five trackers has."""
    updates = [record.config for record in wandb_records(folder, "run")]
    updates += wandb_records(folder, "config")
    items = [item for update in updates for item in update.update]
    (trackio_path,) = Path(folder, "trackio-store").glob("*.db")
    return {
        "tensorboard": tensorboard_hparams(folder),
        "wandb": {item.key: json.loads(item.value_json) for item in items},
        "swanlab": swanlab_config(folder),
        "mlflow": dict(_query(Path(folder, "mlflow.db"), "select key, value from params")),
        "trackio": json.loads(_query(trackio_path, "select config from configs")[-1][0]),
    }


def last_outcomes(folder):
    """Return the run's final status in each SDK's own terms. TensorBoard has none."""
    ((state,),) = _query(Path(folder, "mlflow.db"), "select status from runs")
    finish = swanlab_records(folder, "finish")[-1]
    states = finish.DESCRIPTOR.fields_by_name["state"].enum_type.values_by_number
    return {
        "wandb": wandb_records(folder, "exit")[-1].exit_code,
        "swanlab": states[finish.state].name.rpartition("_")[2],
        "mlflow": state,
        "trackio": trackio(folder)["outcome"][-1][1]["_value"],
    }
