"""How the training rows of runs differ, and which test rows were trained on."""

from pathlib import Path

from mlx_report import find_runs
from mlx_report.analysis.data_changes import RowChanges, compare_rows, read_row_counts
from mlx_report.utils.metrics import LEAKED_TEST_KEY
from tests.support.processes import lora
from tests.support.tiny import chat, write_rows

ROWS = [chat(f"Question {number}?", f"Answer {number}.") for number in range(20)]


def test_compare_counts_added_removed_and_corrected_rows(tiny_args, cli):
    corrected = [chat(f"Question {number}?", "Corrected.") for number in (2, 3, 4)]
    two_turns = {"messages": ROWS[18]["messages"] + ROWS[19]["messages"]}
    versions = {"first": ROWS[:12], "second": [two_turns, *ROWS[11:4:-1], *corrected]}
    for name, rows in versions.items():
        write_rows(train=rows)
        lora(*tiny_args, "--data", "data", "--iters", "1", "--adapter-path", name)
    runs = find_runs()
    changes = compare_rows(*map(read_row_counts, runs))
    assert changes == RowChanges(added=1, removed=2, changed=3)
    output = cli("compare")
    assert changes.describe() in output
    assert runs[0].config["data_fingerprint"]["train"] not in output
    cli("html", "-o", "page.html")
    assert changes.describe() in Path("page.html").read_text()


def test_a_test_loss_on_trained_rows_is_marked(tiny_args, cli):
    write_rows(train=ROWS[:12], test=ROWS[9:16])
    flags = [*tiny_args, "--data", "data", "--iters", "1", "--test"]
    assert "3 test rows leaked" in lora(*flags).output.partition("Test:")[2]

    flags.remove("--train")
    write_rows(test=ROWS[10:16])
    assert "2 test rows leaked" in lora(*flags).output
    write_rows(test=ROWS[12:16])
    assert "leaked" not in lora(*flags).output
    assert find_runs()[0].series(LEAKED_TEST_KEY)[1][-1] == 0
    assert "leaked from" not in cli("show").partition("Test:")[2]
