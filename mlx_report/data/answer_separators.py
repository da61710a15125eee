"""Where the answer begins in `text` rows, which hold a prompt and an answer in one string."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from mlx_report.data.chat_markers import answer_markers, get_first_turn
from mlx_report.data.chat_template import ChatTemplate
from mlx_report.data.rows import prompt_end
from mlx_report.integrations.mlx_lm.data import RowFormat, SplitSource
from mlx_report.utils.messages import UsageError

SAMPLE = 200
_ROWS_WITH_CANDIDATES, _LEAST_ROWS, _SHARE = 10, 3, 0.9
_NAMES = ("response", "assistant", "answer", "output", "completion", "label", "bot", "ai", "a")
_COLON = "[:\uff1a]"
_NEW_LINE = r"(?:\n|\\n)"
_NAMED = re.compile(rf"(?:#+ ?|{_NEW_LINE}| )\**({'|'.join(_NAMES)})\** ?{_COLON}\**", re.I)
_ANY_OTHER = re.compile(
    rf"(?:#+ ?|{_NEW_LINE})[^\W\da-z_][\w ]{{0,30}}{_COLON}"
    r"| [A-Z][A-Za-z]+:"
    r"|=>| -> |\u2192|\t|\|\|\||\n###\n|\[SEP\]|<sep>"
)


def set_answer_separators(
    sources: Iterable[SplitSource], given: str | None, tokenizer: Any
) -> None:
    """Set each source's `answer_after`, by the rows of the first that has text.

    Raises:
        UsageError: None of them has the `given` text.
    """
    sources = list(sources)
    texts = next(filter(None, map(_first_texts, sources)), [])
    found = separator_of(texts, given, ChatTemplate(tokenizer) if texts and tokenizer else None)
    for source in sources:
        source.answer_after = found


def separator_of(
    texts: Sequence[str], given: str | None, template: ChatTemplate | None
) -> str | None:
    """The text that their answers follow. None if they share none; empty if `given` is."""
    if not texts or given == "":
        return given
    if given is not None:
        return _as_the_rows_have_it(given, texts)
    if len(texts) < _LEAST_ROWS:
        return None
    first = texts[:_ROWS_WITH_CANDIDATES]
    markers = [marker for text in first for marker in answer_markers(text)]
    markers += [template.answer_marker] if template and template.answer_marker else []
    named = (found for text in first for found in _NAMED.finditer(text))
    by_name = sorted(filter(_is_a_label, named), key=_unlikeliness)
    for candidate in dict.fromkeys([*markers, *(found[0] for found in by_name)]):
        if _most(_divides(text, candidate) for text in texts):
            return candidate
    # An unknown label has to be there exactly once, and the last such is the answer's.
    for candidate in dict.fromkeys(
        each for text in first for each in _ANY_OTHER.findall(text)[::-1]
    ):
        if _most(text.count(candidate) == 1 and _divides(text, candidate) for text in texts):
            return str(candidate)
    return None


def _is_a_label(found: re.Match[str]) -> bool:
    """And not a word in a sentence, nor the first of some choices."""
    is_a_choice = found[1] == "A" and found[0].replace("A", "B") in found.string[found.end() :]
    return not is_a_choice and not (found[0].startswith(" ") and found[1].islower())


def _unlikeliness(found: re.Match[str]) -> tuple[bool, int]:
    return found[0].startswith(" "), _NAMES.index(found[1].lower())


def holds_text(source: SplitSource) -> bool:
    return bool(_first_texts(source))


def _first_texts(source: SplitSource) -> list[str]:
    texts, row_format = [], RowFormat(source.rows)
    for index in islice(range(len(source.rows)), SAMPLE):
        with contextlib.suppress(KeyError, TypeError):
            texts.append(row_format.standardize(source.rows[index])["text"])
    return [text for text in texts if isinstance(text, str)]


def _as_the_rows_have_it(given: str, texts: Sequence[str]) -> str:
    """A newline or a tab is hard to type, so its escape will do."""
    for separator in (given.replace("\\n", "\n").replace("\\t", "\t"), given):
        if any(prompt_end(text, separator) for text in texts):
            return separator
    raise UsageError(f"--answer-after {given!r} follows a prompt in none of the first rows")


def _divides(text: str, separator: str) -> bool:
    end = prompt_end(text, separator)
    return bool(end and get_first_turn(text[end:]))


def _most(of_each_row: Iterator[bool]) -> bool:
    holds = list(of_each_row)
    return sum(holds) >= _SHARE * len(holds)
