"""Reading and finding stored runs, also when they are damaged or still being written."""

import json
import math
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_report import Reporter, Run, find_runs
from mlx_report.analysis.findings.rules import diagnose_run
from mlx_report.runs.follower import JournalFollower
from mlx_report.runs.journal import Journal
from mlx_report.runs.layout import read_header
from mlx_report.utils.limits import MAX_LINE_BYTES
from mlx_report.utils.training_callback import STATUSES
from tests.support.runs import best_of, store


def get_journal(run):
    return run.path / "journal-0.jsonl"


def read_losses(run):
    return Run(run.path).series("train_loss")[1].tolist()


def test_a_journal_cut_anywhere_gives_its_whole_lines_without_a_warning(caplog):
    run = store(train_loss=[3, 2, 1])
    whole = get_journal(run).read_bytes()
    for cut in range(len(whole)):
        get_journal(run).write_bytes(whole[:cut])
        complete = whole[: cut + 1].count(b"\n")
        assert read_losses(run) == [3, 2, 1][: max(complete - 1, 0)]
        assert Run(run.path).status == ("finished" if complete == 5 else "crashed")
    assert caplog.text == ""


@given(st.lists(st.integers(1, 60), max_size=12))
def test_a_follower_yields_each_entry_once_however_the_writes_are_split(tmp_path_factory, sizes):
    path = tmp_path_factory.mktemp("follow") / "journal-0.jsonl"
    rest = b"".join(b'{"step":%d,"time":1,"values":{}}\n' % step for step in range(9))
    follower = JournalFollower(path)
    steps_read = []
    with path.open("ab", buffering=0) as file:
        for size in [*sizes, len(rest)]:
            file.write(rest[:size])
            rest = rest[size:]
            steps_read += [entry.step for entry in follower.read()]
    assert steps_read == list(range(9))
    assert follower.damaged == 0


@pytest.mark.parametrize(
    "damage",
    [
        b"garbage",
        b"[]",
        b'"event"',
        b"\xff\xfe",
        b'{"step": 1}',
        b'{"event": "resume"}',
        b'{"step": 1.5, "time": 1, "values": {}}',
        b'{"step": 1, "time": 1, "values": {"train_loss": null}}',
        b"x" * (3 * MAX_LINE_BYTES),
    ],
    ids=lambda damage: repr(damage[:30]),
)
def test_only_the_damaged_line_is_skipped(damage, caplog):
    run = store(train_loss=[3, 2, 1])
    lines = get_journal(run).read_bytes().splitlines()
    get_journal(run).write_bytes(b"\n".join([*lines[:2], damage, *lines[3:]]))
    assert read_losses(run) == [3, 1]
    assert "skipped 1 damaged line" in caplog.text


def test_files_that_an_editor_saved_read_like_clean_ones(caplog):
    run = store(train_loss=[3, 2])
    for path in (get_journal(run), run.path / "run.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n\r\n").strip().encode("utf-8-sig"))
    assert read_losses(run) == [3, 2]
    assert Run(run.path).status == "finished"
    assert caplog.text == ""


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["NaN", "end", ""]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["train_loss", "val_loss", "kind", "step", "x"]), inner)
    ),
    max_leaves=6,
)
FIELDS = ["step", "time", "values", "media", "event", "status", "summary", "seconds", "reason"]
VALID_ENTRIES = [{"step": 5, "time": 1, "values": {}}] + [
    {"event": event, "time": 1, "step": 1, "seconds": 1, "values": {}, "status": "failed"}
    for event in ("start", "resume", "system", "end")
]
ENTRIES = st.builds(
    lambda base, changes: json.dumps(base | changes).encode(),
    st.sampled_from(VALID_ENTRIES),
    st.dictionaries(st.sampled_from(FIELDS), JSON_VALUES, max_size=2),
)


@given(st.lists(ENTRIES | st.binary(max_size=30), max_size=8))
def test_no_journal_breaks_the_reader(tmp_path_factory, lines):
    run = store(tmp_path_factory.mktemp("fuzz"), marker={0: 7})  # No resume can roll this back.
    with get_journal(run).open("ab") as file:
        file.write(b"\n".join(lines))
    run = Run(run.path)
    list(run.records())
    assert run.status in STATUSES
    diagnose_run(run)
    for key in run.media_keys():
        list(run.media(key))
    assert run.series("marker")[1].tolist() == [7]


def test_reopening_removes_a_partly_written_line():
    run = store(train_loss=[3])
    with get_journal(run).open("ab") as file:
        file.write(b'{"step": 20, "ti')
    Journal(run.path, read_header(run.path)).end("finished", None)
    assert len([json.loads(line) for line in get_journal(run).read_text().splitlines()]) == 5


def test_a_finished_run_is_summarised_without_reading_its_journal(monkeypatch):
    run = store(train_loss=[3, math.nan], val_loss=[2, -math.inf], peak_memory=[5, 4])
    monkeypatch.setattr(JournalFollower, "batches", lambda self: pytest.fail("it was read"))
    assert run.status == "finished"
    assert best_of(run) == (10, 2, None)
    assert run.summary.peak_memory == 5
    assert math.isnan(run.summary.train_loss)


def test_media_cannot_name_a_file_outside_the_run(caplog):
    run = store(train_loss=[1])
    Path("private.png").write_bytes(b"private")
    media = {"x": {"kind": "image", "file": "../../../private.png", "caption": None}}
    with get_journal(run).open("a") as file:
        print(json.dumps({"step": 1, "time": 1, "values": {}, "media": media}), file=file)
    assert list(run.media("x")) == []
    assert "skipped 'x'" in caplog.text


def test_an_unknown_kind_of_media_reads_as_newer_and_not_as_damaged(caplog):
    run = store(train_loss=[1])
    media = {"x": {"kind": "hologram"}, "note": {"kind": "text", "text": "kept"}}
    with get_journal(run).open("a") as file:
        print(json.dumps({"step": 1, "time": 1, "values": {}, "media": media}), file=file)
    assert list(list(run.records())[-1].media) == ["note"]
    assert "'hologram', needs a newer" in caplog.text
    assert "damaged" not in caplog.text


def test_the_search_is_oldest_first_and_skips_unrelated_folders(caplog):
    kept = [store(name).path for name in ("z", "sweep/a", "m")]
    for hidden in (".cache", "env/lib", "node_modules/x"):
        store(hidden)
    Path("env/pyvenv.cfg").touch()
    Path("other").mkdir()
    Path("other/run.json").write_text("{}")
    Path("sweep/loop").symlink_to("..")
    assert [run.path for run in find_runs()] == kept
    assert caplog.text == ""
    assert [run.path for run in find_runs(kept[0])] == kept[:1]


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("{", "is damaged"),
        ('{"format": 1}', "missing required field `id`"),
        ('{"format": 2}', "Upgrade"),
    ],
)
def test_a_run_that_cannot_be_opened_does_not_hide_the_others(header, message, caplog):
    intact = store("a")
    broken = store("b")
    (broken.path / "run.json").write_text(header)
    assert [run.id for run in find_runs()] == [intact.id]
    assert message in caplog.text


def test_refresh_reads_new_reports():
    with Reporter() as reporter:
        reporter.log({"train_loss": 3}, 1)
        run = Run(reporter.path)
        assert run.status == "running"
        assert run.summary.train_loss == 3
        reporter.log({"train_loss": 2, "new": 1}, 2)
    assert run.status == "running"
    assert run.series("train_loss")[1].tolist() == [3]
    run.refresh()
    assert run.status == "finished"
    assert run.series("train_loss")[1].tolist() == [3, 2]
    assert run.series("new")[0].tolist() == [2]


def test_events_and_fields_from_a_newer_version_are_ignored(caplog):
    run = store(train_loss=[3])
    with get_journal(run).open("a") as file:
        print('{"event": "eclipse", "time": 1, "step": "none"}', file=file)
        print('{"step": 20, "time": 1, "values": {"train_loss": "NaN"}, "mood": 1}', file=file)
    assert str(read_losses(run)) == "[3.0, nan]"
    assert caplog.text == ""


def test_a_run_can_be_moved():
    shutil.move(store(train_loss=[1]).path, "renamed")
    assert read_losses(find_runs()[0]) == [1]
