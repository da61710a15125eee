"""Detect data that teach each fact with one row, so that holding rows out loses facts."""

import re
from collections.abc import Sequence

import numpy as np

from mlx_report.data.leaks import ANSWER, RowHashes
from mlx_report.data.rows import Row, get_content_text

_MIN_ROWS = 10
_MIN_SHARE = 0.8  # of the rows
_MAX_QUESTION_LENGTH = 200  # A longer prompt tends to hold the text that has the answer.
_MAX_ANSWER_LENGTH = 400
_QUESTION_MARKS = ("?", "\uff1f", "\u061f")
_QUESTION_WORD = re.compile(r"(?:who|what|when|where|which|how)\b", re.IGNORECASE)
_WORD = re.compile(r"\w+")
_NUMBER = re.compile(r"\d+(?:[.,:]\d+)*")
_CODE = re.compile(r"[={}`]|\w\(|^select\b", re.IGNORECASE)


def has_single_facts(sample: Sequence[Row], table: RowHashes) -> bool:
    """Return whether most rows are short questions whose answers are found nowhere else.

    Args:
        sample: Some of the rows.
        table: The hashes of all the rows, in which a fact may come again in other words.
    """
    if len(table) < _MIN_ROWS or len(np.unique(table[:, ANSWER])) < _MIN_SHARE * len(table):
        return False
    facts = {_find_new_words(row) for row in sample} - {frozenset()}
    return bool(facts) and len(facts) >= _MIN_SHARE * len(sample)


def _find_new_words(row: Row) -> frozenset[str]:
    """Return the words that an answer adds to its prompt, or none if it seems to be computed."""
    if not row.has_prompt_and_answer:
        return frozenset()
    question = get_content_text(row.prompt_turns[-1])
    answer = row.answer
    is_short = len(question) <= _MAX_QUESTION_LENGTH and len(answer) <= _MAX_ANSWER_LENGTH
    has_question_mark = any(mark in question for mark in _QUESTION_MARKS)
    is_question = has_question_mark or _QUESTION_WORD.match(question)
    is_rephrasing = answer.endswith(_QUESTION_MARKS)  # or a translation
    is_arithmetic = len(_NUMBER.findall(question)) > 1
    if not (is_short and is_question) or is_rephrasing or is_arithmetic or _CODE.search(answer):
        return frozenset()
    prompt = " ".join(map(get_content_text, row.prompt_turns))
    return frozenset(_WORD.findall(answer.casefold())) - set(_WORD.findall(prompt.casefold()))
