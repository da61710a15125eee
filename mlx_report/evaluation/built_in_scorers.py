"""Our scorers. Each takes from an answer what the task is about, so that manners cost nothing."""

import json
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from ..core.json_answers import JSON_SCORER, fields_in, json_in, looks_like_json, parsed, unfenced
from ..core.sequences import shared_length
from ..data.answers import labels_among
from ..judge.labels import LABEL_SCORER, NO_LABEL


class Mark(NamedTuple):
    """An answer's score, what was taken from it, and why it is not right."""

    value: float
    extracted: str | None = None
    why: str = ""


Judge = Callable[[str, str], Mark]  # of an answer and the expected one
_MOST = 0.8  # of the training answers, to choose a scorer by
_SHORT_WORDS, _SHORT_CHARACTERS = 5, 40  # Longer answers can be worded in many ways.
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = rf"(?<![\w.])(?:[-\u2212]\$?)?(?:{_DIGITS})(?:e-?\d\d?|/[1-9]\d*)?"
_MARK = r"####|\\boxed\{|(?i:answer)(?: is)?:?"
_ENDS_IN_A_NUMBER = re.compile(rf"(?:^|=|{_MARK})[\s$]*{_NUMBER}[\s.%$}}]*$")
_FINAL_NUMBER = re.compile(rf"(?:{_MARK})\W*?((?>{_NUMBER}))(?! *[-+*/x=] *\d)")
_QUOTED_OR_END = re.compile(r"""'[^']*'|"[^"]*"|(;|\n\s*\n(?=[A-Z][a-z]))""")
_SQL = re.compile(r"\b(?:select|insert into|update|delete from|create|with \w+ as)\b", re.I)
_BLOCK = re.compile(r"```\w*\n(.*?)(?:```|$)", re.S)
_STRESSED = re.compile(r"(?<!\bnot )(?:\*\*(.+?)\*\*|`(.+?)`|\"(.+?)\")")
_LEADS_UP = re.compile(r"\b(?:is|are|was|be)\b:?|:")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s|\n")


def by_label(known: Sequence[str]) -> Judge:
    """The one label that an answer names first, and does not deny."""
    frame = _Frame(known)
    labels = {frame.core(label): label for label in known}
    spellings = sorted(filter(None, labels), key=len, reverse=True)
    choices = "|".join(map(_label_pattern, spellings)) or "(?!)"
    named = re.compile(rf"(?<![\w-])(?<!\d\.)(?<!\bnot )(?:{choices})(?![\w-]|\.\d)", re.I)

    def names_in(text: str) -> set[str]:
        for sentence in _SENTENCE_END.split(text):
            if found := {_plain(each) for each in named.findall(sentence)} & labels.keys():
                return found
        return set()

    def judge(answer: str, expected: str) -> Mark:
        found = {frame.core(answer)} & labels.keys() or names_in(frame.without(answer))
        if len(found) != 1:
            return Mark(0, _first_sentence(answer), NO_LABEL)
        is_right = found == {frame.core(expected)}
        return Mark(is_right, labels[found.pop()], "" if is_right else "it is another label")

    return judge


def _label_pattern(label: str) -> str:
    """In "a good one" and "no idea", a short label is an ordinary word."""
    pattern = re.escape(label).replace(r"\ ", "[ _]")
    return rf"{pattern}(?! (?!is\b)\w)" if len(label) <= 2 and label.isalpha() else pattern


def by_number(_: Sequence[str]) -> Judge:
    """The number that is marked as the answer, or else the last."""

    def final(text: str) -> str | None:
        numbers = _FINAL_NUMBER.findall(text) or re.findall(_NUMBER, text)
        return re.sub("[,$]", "", numbers[-1]).replace("\u2212", "-") if numbers else None

    def judge(answer: str, expected: str) -> Mark:
        found, wanted = final(answer), final(expected)
        if wanted is None:
            return _compared(_plain(answer), _plain(expected), answer)
        if found is None:
            return Mark(0, None, "it has no number")
        return _compared(_value(found), _value(wanted), found)

    return judge


def _value(number: str) -> Fraction:
    numerator, _, denominator = number.partition("/")
    return Fraction(Decimal(numerator)) / Fraction(Decimal(denominator or 1))


def by_json(_: Sequence[str]) -> Judge:
    """The share of the fields that are right, among those that either has."""

    def judge(answer: str, expected: str) -> Mark:
        if (wanted := json_in(expected)) is None:
            return _compared(_plain(answer), _plain(expected), answer)
        if (found := json_in(answer)) is None:
            return Mark(0, None, "it has no valid JSON")
        own, right = dict(fields_in(found)), dict(fields_in(wanted))
        names = right | own
        wrong = [name for name in names if own.get(name) != right.get(name)]
        why = f"wrong fields: {', '.join(wrong)}" if wrong else ""
        return Mark(1 - len(wrong) / len(names), json.dumps(found, ensure_ascii=False), why)

    return judge


def by_sql(_: Sequence[str]) -> Judge:
    """The first statement, apart from case and spacing."""

    def statement(text: str) -> str:
        block = _BLOCK.search(text)
        text = block[1] if block else text
        starts = list(_SQL.finditer(text))
        start = next((each for each in starts if each[0].isupper() or not each.start()), None)
        start = start or next(iter(starts), None)
        text = text[start.start() if start else 0 :]
        end = next((each.start() for each in _QUOTED_OR_END.finditer(text) if each[1]), None)
        return text[:end].strip()

    def tokens(sql: str) -> list[str]:
        return re.findall(r"\w+|\S", sql.casefold())

    def judge(answer: str, expected: str) -> Mark:
        found = statement(answer)
        return _compared(tokens(found), tokens(statement(expected)), found)

    return judge


def by_text(known: Sequence[str]) -> Judge:
    """Apart from case and spacing: all of an answer, or what its first sentence leads up to."""
    frame = _Frame(known)

    def judge(answer: str, expected: str) -> Mark:
        sentence = _first_sentence(answer)
        stressed = _STRESSED.search(sentence)
        parts = [answer, sentence, _LEADS_UP.split(sentence)[-1]]
        parts += [next(filter(None, stressed.groups()))] if stressed else []
        wanted = frame.core(expected).replace(" ", "")
        for part in parts:
            if frame.core(part).replace(" ", "") == wanted:
                return Mark(1, part.strip())
        return Mark(0, parts[-1].strip(), "it differs")

    return judge


def by_chrf(_: Sequence[str]) -> Judge:
    """The overlap of character n-grams, from 0 to 1."""
    from sacrebleu.metrics.chrf import CHRF

    chrf = CHRF()
    return lambda answer, expected: Mark(chrf.sentence_score(answer, [expected]).score / 100)


def by_equality(_: Sequence[str]) -> Judge:
    return lambda answer, expected: _compared(answer, expected, answer)


# Each is made from the answers that the task is known to have.
BUILT_IN: dict[str, Callable[[Sequence[str]], Judge]] = {
    LABEL_SCORER: by_label,
    "number": by_number,
    JSON_SCORER: by_json,
    "sql": by_sql,
    "text": by_text,
    "chrf": by_chrf,
    "exact": by_equality,
}


def fitting_scorer(answers: Sequence[str]) -> str:
    def most(holds: Callable[[str], object]) -> bool:
        return sum(bool(holds(answer)) for answer in answers) >= _MOST * len(answers) > 0

    if most(lambda answer: looks_like_json(answer) and parsed(answer) is not None):
        return JSON_SCORER
    if labels_among(answers):
        return LABEL_SCORER
    if most(lambda answer: _is_sql(unfenced(answer))):
        return "sql"
    frame = _Frame(answers)
    if most(lambda answer: any(map(_ENDS_IN_A_NUMBER.search, (answer, frame.without(answer))))):
        return "number"
    return "text" if most(lambda answer: _is_short(frame.without(answer))) else "chrf"


def _is_short(text: str) -> bool:
    return len(text.split()) <= _SHORT_WORDS and len(text) <= _SHORT_CHARACTERS


def _is_sql(text: str) -> bool:
    """English can begin with "Select" or "Create" too."""
    start = _SQL.match(text)
    return bool(start and (start[0].isupper() or start[0].islower()))


class _Frame:
    """The whole words that all known answers begin and end with, such as "Code: "."""

    def __init__(self, known: Sequence[str]) -> None:
        words = [answer.split() for answer in set(known)]
        before = shared_length(*words) if words[1:] else 0
        after = shared_length(*(each[before:][::-1] for each in words)) if words[1:] else 0
        first = words[0] if words and all(len(each) > before + after for each in words) else []
        self._before, self._after = " ".join(first[:before]), " ".join(first[len(first) - after :])

    def without(self, text: str) -> str:
        text = " ".join(text.split())
        if text.casefold().startswith(self._before.casefold()):
            text = text[len(self._before) :]
        return text.removesuffix(self._after).strip().removesuffix(".")

    def core(self, text: str) -> str:
        return _plain(self.without(text))


def _plain(text: str) -> str:
    words = " ".join(text.casefold().replace("_", " ").split())
    return words.rstrip(".!").strip("*`\"' ") or words


def _first_sentence(text: str) -> str:
    return _SENTENCE_END.split(text.strip(), maxsplit=1)[0]


def _compared(found: Any, wanted: Any, extracted: str) -> Mark:
    return Mark(1, extracted) if found == wanted else Mark(0, extracted, "it differs")
