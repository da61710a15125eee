"""Under real chat templates, a model that writes what it was trained to is right."""

import datetime
import json

import pytest

from mlx_report.evaluation.datasets import Selection, load_dataset
from mlx_report.evaluation.models import MLXModel
from mlx_report.evaluation.pipeline import predict, score
from mlx_report.evaluation.tasks import ScoringConfig, Task
from mlx_report.integrations.mlx_lm.data import load_tokenizer
from mlx_report.utils.training_config import TrainingConfig
from tests.support.processes import lora
from tests.support.templates import FAMILIES, STOCK, WITH_TOOLS, call, model_of, turn
from tests.support.tiny import chat, write_rows


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folders = {family: model_of(family, tmp_path_factory.mktemp("model")) for family in FAMILIES}
    return {
        k: load_tokenizer(str(folder), trust_remote_code=False) for k, folder in folders.items()
    }


class Parrot(MLXModel):
    """Continues each prompt as a row of `rows` goes on, up to a stop token."""

    def __init__(self, tokenizer, rows):
        render = tokenizer.apply_chat_template
        self.rows = [render(row["messages"], tools=row.get("tools")) for row in rows]

    def complete(self, prompts, stops, *_):
        rests = [next(r[len(p) :] for r in self.rows if r[: len(p)] == p) for p in prompts]
        return [rest[: min(at for at, t in enumerate(rest) if t in stops)] for rest in rests]


def make_task(tokenizer, rows, **options):
    write_rows(test=rows)
    dataset = load_dataset(TrainingConfig.from_values({"data": "data"}), tokenizer, Selection(), [])
    return Task(dataset, ScoringConfig(scorer="auto", **options))


def score_outputs(tokenizer, rows, written):
    task = make_task(tokenizer, rows)
    scored = score(task, predict(task, Parrot(tokenizer, written), losses=[]), None).task
    return scored.scorer, [
        question.tuned for question in sorted(scored.questions, key=lambda q: q.line)
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_plain_answer_has_no_thinking_block_header_or_marker(family, tokenizers):
    rows = [chat(f"{n} squared?", word) for n, word in enumerate(["Zero", "Xone", "Four"])]
    _, answers = score_outputs(tokenizers[family], rows, rows)
    assert [(answer.text, answer.score) for answer in answers] == [
        ("Zero", 1),
        ("Xone", 1),
        ("Four", 1),
    ]
    for sample in make_task(tokenizers[family], rows).dataset.samples:
        assert tokenizers[family].decode(sample.answer_tokens[:-1]) == sample.expected


@pytest.mark.parametrize("family", ["Qwen3", "Qwen3.5", "gpt-oss"])
def test_reasoning_is_the_models_to_write_and_is_not_compared(family, tokenizers):
    def rows(reasoning):
        answer = turn("assistant", "Four", reasoning_content=reasoning, thinking=reasoning)
        return [{"messages": [turn("user", "2 squared?"), answer]}]

    (example,) = make_task(tokenizers[family], rows("Twice two.")).dataset.samples
    assert "Twice two." in tokenizers[family].decode(example.answer_tokens)
    _, (answer,) = score_outputs(tokenizers[family], rows("Twice two."), rows("Two and two."))
    assert (answer.text, answer.score) == ("Four", 1)


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_calls_are_compared_by_name_and_arguments(family, tokenizers):
    def rows(*answers):
        chats = ([turn("user", f"Count {n}"), answer] for n, answer in enumerate(answers))
        return [{"messages": turns, "tools": [STOCK]} for turns in chats]

    expected = rows(*[call(1, {"item": 1, "in": "a"})] * 2, turn("assistant", "No"))
    written = rows(call(1, {"in": "a", "item": 1}), call(1, {"item": 2, "in": "a"}), call(1))
    scorer, answers = score_outputs(tokenizers[family], expected, written)
    assert (scorer, [answer.score for answer in answers]) == ("tools", [1, 0, 0])
    assert json.loads(answers[1].text) == [{"name": "stock", "arguments": {"item": 2, "in": "a"}}]


def test_each_turn_of_a_chat_is_a_question(tokenizers):
    first = chat("Hi?", "Hello")
    both = {"messages": first["messages"] + chat("And?", "Bye")["messages"]}
    _, answers = score_outputs(tokenizers["Qwen3"], [both], [chat("Hi?", "ye."), both])
    assert [(answer.text, answer.score) for answer in answers] == [("ye.", 0), ("Bye", 1)]


def test_thinking_is_as_in_training_unless_the_user_says(tokenizers):
    class Listener(MLXModel):
        def complete(self, prompts, *_):
            ends.append(tokenizers["Qwen3.5"].decode(prompts[0]).rpartition("assistant\n")[2])
            return [[]]

    ends = []
    rows = [chat("2 squared?", "Four")]
    for options in (None, {"enable_thinking": True}):
        task = make_task(tokenizers["Qwen3.5"], rows, template_options=options)
        predict(task, Listener(None, None), losses=[])
    assert ends == ["<think>\n\n</think>\n\n", "<think>\n"]
    assert task.dataset.usage.template_options == {"enable_thinking": False}


@pytest.mark.slow
def test_runs_of_different_days_compare_under_a_template_with_the_date(tiny_args, cli, monkeypatch):
    model = model_of("Llama 3.2")
    for day in (1, 22):
        today = f"__import__('datetime').datetime(2030, 5, {day})"
        setup = "import transformers.utils.chat_template_utils as t, types; "
        setup += f"t.datetime = types.SimpleNamespace(now=lambda: {today})"
        flags = ["--model", model, "--iters", "2", "--shots", "0", "--num-layers", 1 + day % 2]
        lora(*tiny_args, *flags, "--adapter-path", f"sweep/{day}", setup=setup)
        clock = type("Clock", (), {"now": lambda day=day: datetime.datetime(2030, 5, day)})
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
        cli("eval", f"sweep/{day}", "--no-generate")
    for flags in ([], ["--monitor", "eval/nll"]):
        assert json.loads(cli("compare", "sweep", *flags, "--json"))["examples"] == 8
