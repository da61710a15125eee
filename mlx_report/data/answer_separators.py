"""Find where the answer begins in `text` rows, which hold a prompt and an answer in one string."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from mlx_report.data.chat_markers import find_answer_markers, get_first_turn
from mlx_report.data.chat_template import ChatTemplate
from mlx_report.data.rows import find_prompt_end, is_replayed
from mlx_report.integrations.mlx_lm.data import RowFormat, SplitSource
from mlx_report.utils.messages import UsageError

NUM_SAMPLED_ROWS = 200
_NUM_CANDIDATE_ROWS = 10  # Candidate separators are collected from this many rows.
_MIN_ROWS = 3
_MIN_MATCHING_SHARE = 0.9
# The most likely label comes first.
_ANSWER_LABELS = (
    "response",
    "assistant",
    "answer",
    "output",
    "completion",
    "label",
    "bot",
    "ai",
    "a",
)
_COLON = "[:\uff1a]"
_NEW_LINE = r"(?:\n|\\n)"
_ANSWER_LABEL = re.compile(
    rf"(?:#+ ?|{_NEW_LINE}| )\**({'|'.join(_ANSWER_LABELS)})\** ?{_COLON}\**", re.I
)
_OTHER_SEPARATOR = re.compile(
    rf"(?:#+ ?|{_NEW_LINE})[^\W\da-z_][\w ]{{0,30}}{_COLON}"
    r"| [A-Z][A-Za-z]+:"
    r"|=>| -> |\u2192|\t|\|\|\||\n###\n|\[SEP\]|<sep>"
)


def set_answer_separators(
    sources: Iterable[SplitSource], separator: str | None, tokenizer: Any
) -> None:
    """Set `answer_after` on every source, as detected in the first source that has `text` rows.

    Args:
        separator: The value of `--answer-after`, if the user gave one.

    Raises:
        UsageError: None of the sampled rows has the user's separator.
    """
    sources = list(sources)
    texts: list[str] = []
    for source in sources:
        texts = _read_first_texts(source)
        if texts:
            break
    template = ChatTemplate(tokenizer) if texts and tokenizer else None
    answer_after = detect_separator(texts, separator, template)
    for source in sources:
        source.answer_after = answer_after


def detect_separator(
    texts: Sequence[str], separator: str | None, template: ChatTemplate | None
) -> str | None:
    """Return the string that precedes the answer in most texts, or None if there is none.

    Args:
        separator: The value of `--answer-after`, which replaces detection. An empty string
            means that the texts hold no prompts, and is returned as it is.

    Raises:
        UsageError: None of the texts has the user's separator.
    """
    if not texts or separator == "":
        return separator
    if separator is not None:
        return _resolve_user_separator(separator, texts)
    if len(texts) < _MIN_ROWS:
        return None
    first_texts = texts[:_NUM_CANDIDATE_ROWS]
    for candidate in _find_known_separators(first_texts, template):
        if _is_mostly_true(_splits_text(text, candidate) for text in texts):
            return candidate
    # An unknown separator must occur exactly once. Of several, the last precedes the answer.
    unknown: list[str] = [
        match for text in first_texts for match in reversed(_OTHER_SEPARATOR.findall(text))
    ]
    for candidate in dict.fromkeys(unknown):
        if _is_mostly_true(
            text.count(candidate) == 1 and _splits_text(text, candidate) for text in texts
        ):
            return candidate
    return None


def _find_known_separators(texts: Sequence[str], template: ChatTemplate | None) -> list[str]:
    """List chat markers, and then labels such as "Answer:", with the most likely first."""
    separators = [marker for text in texts for marker in find_answer_markers(text)]
    if template and template.answer_marker:
        separators.append(template.answer_marker)
    labels = [match for text in texts for match in _ANSWER_LABEL.finditer(text) if _is_label(match)]
    separators += [match[0] for match in sorted(labels, key=_rank_label)]
    return list(dict.fromkeys(separators))


def _is_label(match: re.Match[str]) -> bool:
    """Return whether a match is a label, and not a word in a sentence or option A of a list."""
    is_option = match[1] == "A" and match[0].replace("A", "B") in match.string[match.end() :]
    is_in_sentence = match[0].startswith(" ") and match[1].islower()
    return not is_option and not is_in_sentence


def _rank_label(match: re.Match[str]) -> tuple[bool, int]:
    """Return a sort key that puts headings and line starts before labels within a line."""
    return match[0].startswith(" "), _ANSWER_LABELS.index(match[1].lower())


def has_text_rows(source: SplitSource) -> bool:
    """Return whether any of a split's first rows is a `text` row."""
    return bool(_read_first_texts(source))


def _read_first_texts(source: SplitSource) -> list[str]:
    texts = []
    row_format = RowFormat(source.rows)
    records = (source.rows[index] for index in range(len(source.rows)))
    task_records = (record for record in records if not is_replayed(record))
    for record in islice(task_records, NUM_SAMPLED_ROWS):
        with contextlib.suppress(KeyError, TypeError):
            texts.append(row_format.standardize(record)["text"])
    return [text for text in texts if isinstance(text, str)]


def _resolve_user_separator(separator: str, texts: Sequence[str]) -> str:
    """Return the spelling that the texts use. A newline or a tab may be typed as its escape."""
    unescaped = separator.replace("\\n", "\n").replace("\\t", "\t")
    for spelling in (unescaped, separator):
        if any(find_prompt_end(text, spelling) for text in texts):
            return spelling
    raise UsageError(
        f"--answer-after {separator!r} was not found after a prompt in any of the first rows"
    )


def _splits_text(text: str, separator: str) -> bool:
    """Return whether the separator has a prompt before it and an answer after it."""
    end = find_prompt_end(text, separator)
    return bool(end and get_first_turn(text[end:]))


def _is_mostly_true(row_matches: Iterator[bool]) -> bool:
    matches = list(row_matches)
    return sum(matches) >= _MIN_MATCHING_SHARE * len(matches)
