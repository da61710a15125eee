"""`text` rows, which hold a prompt and an answer in one string."""

import json
import random

import pytest

from mlx_report import find_runs
from mlx_report.cli import main
from tests.support.checking import exchanges, list_problems, problem_kinds
from tests.support.processes import lora
from tests.support.templates import with_template
from tests.support.tiny import write_rows

FORMS = {  # a row, and what its answer follows
    "<s>[INST] {q} [/INST] {a}</s>": "[/INST]",
    "<|im_start|>user\n{q}<|im_end|>\n<|im_start|>assistant\n{a}<|im_end|>\n": (
        "<|im_start|>assistant"
    ),
    "<bos><start_of_turn>user\\n{q}<end_of_turn>\\n<start_of_turn>model\\n{a}<end_of_turn>": (
        "<start_of_turn>model"
    ),
    "### Instruction:\n{q}\n\n### Response:\n{a}": "### Response:",
    "table: 1\nQ: {q}\nA: {a}": "\nA:",
    "{q}\nA: red\nB: blue\nAnswer: {a}": "\nAnswer:",
    "Symptoms: '{q}'. Question: 'Why?'. Response: {a}": " Response:",
    "### Sentence:\n{q}\n\n### Plain English:\n{a}": "### Plain English:",
    "{q}\nA: red\nB: blue\nCorrect: {a}": "\nCorrect:",
    "{q} => {a}": "=>",
}


def make_text_rows(form, numbers, answer="shelf {}"):
    return [{"text": form.format(q=f"Where is {n}?", a=answer.format(n))} for n in numbers]


@pytest.mark.parametrize(("form", "separator"), FORMS.items())
def test_the_separator_is_detected_and_leaks_are_found_by_the_prompt(form, separator, check):
    write_rows(
        train=make_text_rows(form, range(12)), valid=make_text_rows(form, range(10, 14), "row {}")
    )
    result = check()
    assert result.report["answer_after"] == separator
    assert result.report["example"]["answer"] == "shelf 0"
    assert ("leak", "valid", [1, 2]) in list_problems(result)


@pytest.mark.parametrize("form", FORMS)
def test_the_suggested_command_writes_rows_that_can_be_masked(form, check, capsys):
    write_rows(train=make_text_rows(form, range(12)))
    (problem,) = check("--mask-prompt").report["problems"]
    assert main(problem["actions"][0][1:]) == 0
    assert list_problems(check("--mask-prompt", data="clean")) == []
    prompt, answer = exchanges()[0]
    assert "Where is 0?" in prompt
    assert not {*"<["} & {*prompt}
    assert answer == "shelf 0"


def test_the_markers_of_the_models_template_are_recognized(tiny, check):
    template = "{% for m in messages %}@{{ m.role[0] }}@{{ m.content }}<eos>{% endfor %}"
    model = with_template(tiny / "model", template + "{{ '@a@' if add_generation_prompt }}")
    write_rows(train=make_text_rows("@u@{q}<eos>@a@{a}<eos>", range(12)))
    assert check("--mask-prompt", "--write", "clean", model=model).report["problems"] == []
    assert exchanges()[0] == ("Where is 0?", "shelf 0")


@pytest.mark.parametrize(
    "words",
    [
        "the sea was calm. Note: it rained\n and a boat came in".split(" "),
        ["def f(x) -> int:\n", "    return x\n", "# Answer: none\n", "pass\n", "x = 1\n"],
        ["Ann: hello\n", "Bob: well\n", "Ann: so\n", "Cy: no\n"],
    ],
)
def test_no_separator_is_detected_in_plain_text(words, check):
    rng = random.Random(0)
    write_rows(train=[{"text": f"{n} " + " ".join(rng.choices(words, k=7))} for n in range(40)])
    assert check().report["answer_after"] is None


def test_answer_after_sets_the_separator_or_turns_detection_off(tiny, check):
    write_rows(train=[*make_text_rows("{q}\n{a}", range(12)), {"text": "alone"}])
    assert check().report["answer_after"] is None
    result = check("--answer-after", "?\\n")
    assert result.report["example"]["answer"] == "shelf 0"
    assert list_problems(result) == [("no_separator", "train", [13])]
    model = str(tiny / "model")
    assert main(["check", "--model", model, "--data", "data", "--answer-after", "=>"]) == 2
    write_rows(
        train=make_text_rows("{q} => {a}", range(12)),
        valid=make_text_rows("{q} => {a}", range(4), "x {}"),
    )
    assert problem_kinds(check()) == {"leak"}
    assert problem_kinds(check("--answer-after", "")) == set()


def test_training_and_eval_exclude_rows_whose_prompt_was_trained_on(tiny_args, cli):
    form = "{q} | {a}"
    write_rows(
        train=make_text_rows(form, range(12)), valid=make_text_rows(form, range(9, 17), "row {}")
    )
    lora(*tiny_args, "--data", "data", "--answer-after", " | ")
    assert json.loads(cli("show", "--json"))["verdict"]["leaked"] == 3
    result = json.loads(cli("eval", find_runs()[0].path, "--generate", "--json"))["results"][-1]
    assert sorted(answer["expected"] for answer in result["answers"]) == [
        f"row {n}" for n in range(12, 17)
    ]


@pytest.mark.parametrize(
    ("form", "first"),
    [
        ("Q: {q}\nA: Well. So the answer: {a}", "Well. So the answer: shelf 0"),
        ("{q}\nAnswer: Use <s>{a}</s>", "Use <s>shelf 0</s>"),
        ("### Human: {q}### Assistant: {a}### Human: And?### Assistant: no", "shelf 0"),
    ],
)
def test_the_copy_keeps_each_answer_whole(form, first, check):
    write_rows(train=make_text_rows(form, range(12)))
    check("--mask-prompt", "--write", "clean")
    assert exchanges()[0][1] == first
    assert "Where is 0?" in exchanges()[0][0]
