"""What real chat templates do to rows, and what `check` says of it."""

import pytest

from tests.support.checking import exchanges, list_problems, problem_kinds, read_splits
from tests.support.templates import FAMILIES, STOCK, WITH_TOOLS, call, model_of, turn, with_template
from tests.support.tiny import chat, write_rows

MASKED = ("--mask-prompt", "--max-seq-length", "4096")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: model_of(family, tmp_path_factory.mktemp("model")) for family in FAMILIES}


def make_tool_chat(n):
    turns = [turn("user", f"Count {n}."), call(n), turn("tool", '"5"\nleft')]
    return {"messages": [*turns, turn("assistant", "There are 5.")], "tools": [STOCK]}


def make_chats(*turns):
    """Return twelve chats. Each argument makes a turn from the row's number."""
    return [{"messages": [make_turn(n) for make_turn in turns]} for n in range(12)]


def user(n):
    return turn("user", f"Where is {n}?")


def assistant(n):
    return turn("assistant", f"On shelf {n}.")


@pytest.mark.parametrize("flags", [MASKED, MASKED[1:]])
@pytest.mark.parametrize("family", FAMILIES)
def test_clean_rows_have_no_problems(family, flags, models, check):
    awkward = [" padded \n", 'a "quote" \\ <b> [1]', "猫 e\u0301 🙂", "5", "one\n\ntwo", "<s>"]
    rows = [chat(f"{text} {n}?", text) for n, text in enumerate(awkward)]
    rows += [chat("Why?", "Because.", system="Be brief."), chat("Hi", "Hello")]
    rows.append({"messages": [*rows[-1]["messages"], user(1), assistant(1)]})
    if family in WITH_TOOLS:
        rows += [
            make_tool_chat(1),
            make_tool_chat(1) | {"messages": make_tool_chat(1)["messages"][:2]},
        ]
    if family != "gpt-oss":
        rows.append(chat("Think", "<think>\nhmm\n</think>\n\nDone"))
    write_rows(train=rows)
    assert list_problems(check(*flags, model=models[family])) == []


@pytest.mark.parametrize(
    ("family", "rows", "kind"),
    [
        (
            "Qwen2.5",
            make_chats(lambda n: turn("human", f"Where is {n}?"), assistant),
            "dropped_message",
        ),
        (
            "Qwen3",
            make_chats(lambda n: turn("user", [{"type": "text", "text": f"Why {n}?"}]), assistant),
            "dropped_message",
        ),
        ("Qwen3", make_chats(user, lambda n: turn("assistant", {"shelf": n})), "dropped_message"),
        ("Llama 3.2", make_chats(user, lambda n: turn("assistant", {"shelf": n})), "unreadable"),
        *[
            (family, make_chats(user, lambda n: call(n, f'{{"item": {n}}}')), "quoted_twice")
            for family in ("Qwen2.5", "Llama 3.2", "gpt-oss")
        ],
        *[
            (
                family,
                make_chats(lambda n: turn("user", f"[INST] Where is {n}? [/INST]"), assistant),
                "already_templated",
            )
            for family in FAMILIES
        ],
        (
            "Gemma 3",
            make_chats(user, lambda n: turn("assistant", f"At {n}<end_of_turn>")),
            "already_templated",
        ),
    ],
)
def test_rows_that_a_template_garbles_are_reported_and_fixed_in_the_copy(
    family, rows, kind, models, check
):
    write_rows(train=rows)
    result = check(*MASKED, "--write", "clean", model=models[family])
    assert result.exit_code == 1
    assert list_problems(result)[0][1:] == ("train", list(range(1, 13)))
    if kind != "unreadable":
        assert problem_kinds(result) == {kind}
    assert list_problems(check(*MASKED, data="clean", model=models[family])) == []
    assert len(exchanges()) == 12


def test_a_template_with_no_tools_drops_calls_in_any_turn(models, check):
    write_rows(train=[make_tool_chat(n) for n in range(4)])
    assert problem_kinds(check(model=models["Phi-3.5"])) == {"dropped_tool_call", "dropped_message"}


@pytest.mark.parametrize(
    ("family", "key", "is_kept"),
    [
        ("Qwen3", "reasoning_content", True),
        ("gpt-oss", "thinking", True),
        ("Gemma 3", "reasoning_content", False),
    ],
)
def test_reasoning_is_reported_if_the_template_ignores_its_key(family, key, is_kept, models, check):
    write_rows(train=make_chats(user, lambda n: assistant(n) | {key: "Let me look."}))
    expected = set() if is_kept else {"dropped_reasoning"}
    assert problem_kinds(check(*MASKED, model=models[family])) == expected


def test_a_generation_prompt_that_differs_from_the_row_is_reported(tiny, check):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content.split('</think>')[-1] }}<eos>"
        "{% endfor %}{% if add_generation_prompt %}assistant: <think>{% endif %}"
    )
    model = with_template(tiny / "model", template)
    write_rows(train=[chat(f"Double {n}?", f"<think>add</think>It is {2 * n}.") for n in range(4)])
    assert problem_kinds(check("--mask-prompt", model=model)) == {
        "dropped_reasoning",
        "hidden_answer",
    }
    assert problem_kinds(check(model=model)) == {"dropped_reasoning", "other_prompt"}


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        (lambda n: {"prompt": [user(n)], "completion": [assistant(n)]}, "python_text"),
        (
            lambda n: {"prompt": f"Q: Where is {n}?\nA: ", "completion": f"On shelf {n}.<eos>"},
            "already_templated",
        ),
    ],
)
def test_completions_with_messages_or_markers_are_reported_and_converted(row, kind, check):
    write_rows(train=map(row, range(12)))
    assert problem_kinds(check("--write", "clean")) == {kind}
    assert exchanges() == sorted((f"Where is {n}?", f"On shelf {n}.") for n in range(12))


def test_turns_that_a_mask_hides_are_counted_and_each_gets_a_row(models, check):
    write_rows(train=[make_tool_chat(n) for n in range(20)])
    result = check(*MASKED, "--write", "clean", model=models["Qwen2.5"])
    (problem,) = result.report["problems"]
    assert problem["kind"] == "unlearned_turns"
    assert "20 of 40 " in problem["message"]
    assert list_problems(check(*MASKED, data="clean", model=models["Qwen2.5"])) == []
    for rows in read_splits().values():
        by_length = [[r["messages"][0] for r in rows if len(r["messages"]) == n] for n in (2, 4)]
        assert by_length[0] == by_length[1]
        assert by_length[0] != []
    assert list_problems(check(*MASKED[1:], model=models["Qwen2.5"])) == []
