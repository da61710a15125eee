"""The functions behind the commands."""

import json
from pathlib import Path

import pytest

from mlx_report import UsageError, check, compare, evaluate, find_runs, ship

pytestmark = pytest.mark.usefixtures("_in_a_learned_project")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: check(model=Path("model"), data="data"), "check --model model --data data"),
        (lambda: compare(Path("adapters")), "compare adapters"),
        (lambda: evaluate("adapters", examples=9), "eval adapters --examples 9"),
        (lambda: ship("adapters", Path("out")), "ship adapters -o out"),
    ],
)
def test_a_result_is_what_its_command_prints(call, words, cli, capsys):
    result = call()
    assert capsys.readouterr().out == ""
    assert json.loads(json.dumps(result.as_json())) == json.loads(cli(*words.split(), "--json"))
    assert repr(result).split() == cli(*words.split()).split()


def test_a_function_is_a_scorer_and_a_notebook_gets_text_as_text():
    def length(answer):
        return len(answer)

    (run,) = find_runs()
    evaluated = evaluate(run, scorer=length)
    answers = [answer["answer"] for answer in evaluated.as_json()["results"][-1]["answers"]]
    assert evaluated.figures["eval/score"] == pytest.approx(sum(map(len, answers)) / len(answers))
    Path("rows.csv").write_text("<script>,b\n1,2\n")
    shown = check(model="model", data="rows.csv")._repr_html_()
    assert "&lt;script&gt;" in shown
    assert "<script>" not in shown


def test_a_wrong_keyword_is_named():
    with pytest.raises(TypeError, match="shot"):
        evaluate("adapters", shot=1)
    with pytest.raises(UsageError, match="max_seq_length"):
        check(model="model", data="data", max_seq_len=9)
