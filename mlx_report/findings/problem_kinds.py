"""The kinds of problem that a check of the data finds."""

from typing import NamedTuple


class _Kind(NamedTuple):
    """What all problems of one kind have in common. A copy leaves out the rows that it `drops`."""

    what: str
    advice: str
    harms: bool = True
    drops: bool = False


_COPY = "`mlx_report check --write DIR`"
_DROP = f"Mend those rows, or let {_COPY} write a copy without them."
_CONVERT = f"{_COPY} writes a copy in the form that templates expect."
KINDS = {  # gravest first
    "needs_conversion": _Kind("", ""),
    "no_chat_template": _Kind(
        "chats and completions need a chat template, and the model's tokenizer has none",
        'Use an instruct model, or rows of the form {"text": ...}.',
    ),
    "too_few_rows": _Kind("", "Add rows, or lower --batch-size."),
    "unreadable": _Kind("", _DROP, drops=True),
    "empty_answer": _Kind("no answer, or an empty or null one", _DROP, drops=True),
    "null_prompt": _Kind("the prompt is null", _DROP, drops=True),
    "same_pair": _Kind(
        "the chosen answer is the rejected one, so it teaches nothing", _DROP, drops=True
    ),
    "cut_pair": _Kind(
        "the two answers differ only after the cut to {limit:,} tokens, so it teaches nothing",
        "Raise --max-seq-length.",
        drops=True,
    ),
    "unread_field": _Kind("", f"{_COPY} writes a copy whose rows take it in."),
    "dropped_message": _Kind(
        "", f"{_CONVERT} A role that this one lacks, such as 'tool', needs another model."
    ),
    "python_text": _Kind(
        "a list or an object stands in place of a string, and is learned as Python text", _CONVERT
    ),
    "dropped_tool_call": _Kind(
        "the chat template leaves out a tool call", "Use a model whose chat template has tools."
    ),
    "quoted_twice": _Kind(
        "a call's arguments are a string, which the chat template quotes again", _CONVERT
    ),
    "already_templated": _Kind(
        "it has chat markers or an end token already, and the template adds its own", _CONVERT
    ),
    "dropped_reasoning": _Kind(
        "the chat template leaves out the answer's reasoning, so that is not learned",
        "Use a model whose template keeps it, or take it out of the rows.",
    ),
    "hidden_answer": _Kind(
        "the mask covers the start of the answer, since the template's prompt is longer than the "
        "row's",
        "Leave out --mask-prompt, or use a template whose rows begin with their prompt.",
    ),
    "other_prompt": _Kind(
        "the chat template will prompt the model with other text than these rows have",
        "Use a template whose rows begin with their prompt.",
    ),
    "no_target": _Kind(
        "no token is left to learn after masking and the cut to {limit:,} tokens",
        "Raise --max-seq-length, or shorten those prompts.",
        drops=True,
    ),
    "truncated": _Kind(
        "longer than {limit:,} tokens, so the model never sees how the answer ends",
        "Raise --max-seq-length, or split the long examples.",
        drops=True,
    ),
    "no_eos": _Kind(
        "no end-of-sequence token among those learned, so the model is not taught to stop",
        "Have the chat template end each answer with the tokenizer's eos_token.",
    ),
    "double_bos": _Kind(
        "the start token comes twice",
        "Take the start token out of the text; the tokenizer adds one.",
    ),
    "broken_json": _Kind("the answer is not valid JSON, as the others are", _DROP, drops=True),
    "leak": _Kind(
        "also in the training set, so the scores on it will flatter the model",
        f"Hold out other rows, or let {_COPY} do so in a copy.",
    ),
    "test_is_validation": _Kind(
        "these test rows are validation rows, which choose the weights that they would test",
        f"Hold out other rows, or let {_COPY} do so in a copy.",
    ),
    "misnamed_file": _Kind("", "Rename it."),
    "unread_split": _Kind(
        "mlx-lm reads only a split named 'valid', so this one goes unused",
        f"Give valid_split under hf_dataset in a --config file, or let {_COPY} write a copy.",
    ),
    "unfit_weights": _Kind("", ""),
    "warmup": _Kind("", "Shorten it."),
    "unlearned_turns": _Kind(
        "", f"With --mask-prompt, {_COPY} gives each turn a row.", harms=False
    ),
    "conflicting_labels": _Kind(
        "one prompt has different labels", "If only one is right, mend the others.", harms=False
    ),
    "lopsided_label": _Kind(
        "", "A model that always says it will look good; add rows of the others.", harms=False
    ),
    "longer_chosen": _Kind(
        "",
        "A model can learn length alone; add pairs whose chosen answer is the shorter.",
        harms=False,
    ),
    "not_json": _Kind(
        "the answers look like JSON, and most do not parse",
        "If they are meant to be JSON, write them with json.dumps.",
        harms=False,
    ),
    "escaped_newlines": _Kind(
        "a backslash and an n, and no newline, so the model learns those two characters",
        "If newlines are meant, they were escaped twice.",
        harms=False,
    ),
    "no_separator": _Kind(
        "", "They count as text with no prompt; --answer-after TEXT names another.", harms=False
    ),
    "duplicate": _Kind(
        "the same as an earlier row, but for case and spacing at most",
        f"If that is not meant, {_COPY} keeps one of each.",
        harms=False,
        drops=True,
    ),
    "unused_columns": _Kind(
        "", "To have one in the prompt, give --prompt-column for each.", harms=False
    ),
    "title": _Kind("", "", harms=False),
    "blank_line": _Kind(
        "blank, which stock mlx-lm cannot read", "mlx-report passes over them.", harms=False
    ),
    "encoding": _Kind(
        "not plain UTF-8, which stock mlx-lm cannot read",
        f"Unicode is read all the same, and {_COPY} writes UTF-8.",
        harms=False,
    ),
    "setting": _Kind("", "", harms=False),
}


# Beside the kinds whose rows it drops, a copy has none of these.
MENDED_BY_WRITING = ("leak", "test_is_validation", "too_few_rows", "blank_line", "encoding")
