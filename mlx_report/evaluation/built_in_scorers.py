"""The built-in scorers, and the choice among them.

A scorer is built from the answers that a task is known to have. It accepts a right answer inside
a sentence or in another notation. If it cannot tell what an answer says, the answer is wrong.

To add one, write a `make_*_scorer` function and list it in `BUILT_IN`.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from mlx_report.analysis.answers import CHRF_SCORER, LABEL_SCORER, NO_LABEL_REASON
from mlx_report.analysis.json_answers import (
    JSON_SCORER,
    extract_json,
    flatten_json,
    looks_like_json,
    parse_json_answer,
    strip_code_fence,
)
from mlx_report.data.labels import find_labels
from mlx_report.utils.sequences import common_prefix_length

# Stored with each score, and scores of different versions are never compared. Count down whenever
# a scorer changes: 0 is that of releases up to 0.3, and a user's scorer has a positive checksum.
VERSION = -1


class Score(NamedTuple):
    """An answer's score, what was extracted from it, and why it is not right."""

    value: float
    extracted: str | None = None
    why: str = ""


ScoreFunction = Callable[[str, str], Score]  # takes an answer and the expected answer


def _right_or_wrong(extracted: str, *, is_right: bool, why: str = "it does not match") -> Score:
    return Score(1, extracted) if is_right else Score(0, extracted, why)


# Reading an answer

_HAN = "\u3400-\u9fff"
_KANA = "\u3040-\u30ff"
_SOUTHEAST_ASIAN = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Burmese and Khmer
UNSPACED_SCRIPTS = _HAN + _KANA + _SOUTHEAST_ASIAN
_WORD_CHARACTER = rf"[^\W{UNSPACED_SCRIPTS}]"
_FINAL_MARKS = ".!\u3002\uff01"
_QUOTES = "*`\"'\u201c\u201d\u300c\u300d"

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])|\n\s*")
_CLAUSE_END = re.compile(
    r"[,;\uff0c\uff1b\u3001\u2014]|\b(?:(?<!anything )but|because|since|so|therefore)\b", re.I
)
_NEGATION = re.compile(
    r"\b(?:not|no(?! doubt)|non|none|nothing|never|neither|nor|cannot|hardly|without|unlikely"
    r"|barely|scarcely|lacks?|fails? to"
    r"|far from|free of|rather than|instead of|other than|anything but|opposite of|except|whether"
    r"|(?<!no )doubt|wrong|(?:is|was|do|does)nt|nicht|kein\w*|pas|não|niet|geen|не)\b"
    r"|n['\u2019]t\b|不|非(?!常)|没|沒|无|無",
    re.I,
)
_NEGATION_AFTER = re.compile(
    r"\W*(?:(?:it )?(?:is|was|does|would)(?: not|n['\u2019]t| wrong| incorrect)|(?:no|false)\W*$)"
    r"|\w{0,2}(?:では|じゃ)(?:な|ありません)",
    re.I,
)
_RETRACTION = re.compile(r"\W*(?:no\b[,.!]|no wait|wait|actually|sorry|correction|or)(?!\w)", re.I)
_LEAD_IN = re.compile(r"\b(?:is|are|was|be|it's)\b:?\s|:\s|\uff1a|答案是", re.I)
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
_FINAL_ANSWER = re.compile(r"<answer>\s*([^<]*?)\s*</answer>|(?<!#)####(?!#) *(.+)\s*\Z")


class _CommonAffixes:
    """The words that all known answers begin and end with, such as "Code:" or "kg"."""

    def __init__(self, known: Sequence[str]) -> None:
        self.prefix: list[str] = []
        self.suffix: list[str] = []
        answers = [answer.split() for answer in set(known)]
        if len(answers) > 1:
            before = common_prefix_length(*answers)
            after = common_prefix_length(*(words[before:][::-1] for words in answers))
            if all(len(words) > before + after for words in answers):
                self.prefix = answers[0][:before]
                self.suffix = answers[0][len(answers[0]) - after :]
        prefix = r"\s+".join(map(re.escape, self.prefix))
        suffix = r"\s+".join(map(re.escape, self.suffix)).removesuffix(r"\.")
        self._prefix = re.compile(rf"\A{prefix}(?:\s+|(?<=\W))", re.I)
        self._suffix = re.compile(rf"(?:\s|(?<=\d)){suffix}\.?\Z")

    def strip(self, text: str) -> str:
        """Remove the common prefix and suffix from a text that has them."""
        text = text.strip()
        if self.prefix:
            text = self._prefix.sub("", text)
        if self.suffix:
            text = self._suffix.sub("", text)
        return text.strip()


def _strip_quotes_and_period(text: str) -> str:
    """Remove a final period, and any quotes or emphasis around the text."""
    inner = " ".join(text.split()).rstrip(_FINAL_MARKS)
    while len(inner) > 2 and inner[0] in _QUOTES and inner[-1] in _QUOTES:
        inner = inner[1:-1].rstrip(_FINAL_MARKS)
    return inner or text.strip()


def _split_sentences(text: str) -> list[str]:
    return [sentence for sentence in _SENTENCE_END.split(text.strip()) if sentence] or [""]


def _is_retracted(later_sentences: Sequence[str]) -> bool:
    """Return whether a later sentence takes the answer back, as "No, wait" does."""
    return any(map(_RETRACTION.match, later_sentences))


def _strip_lead_in(sentence: str) -> str | None:
    """Return the "Paris" of "The capital is Paris", unless the sentence denies or lists."""
    lead_ins = list(_LEAD_IN.finditer(sentence))
    if not lead_ins or _NEGATION.search(sentence, 0, lead_ins[-1].start()):
        return None
    between = sentence[lead_ins[0].end() : lead_ins[-1].start()]
    if re.search(r"[,;]|\b(?:and|or)\b", between):
        return None
    return sentence[lead_ins[-1].end() :]


def _find_marked_answer(text: str) -> str | None:
    r"""Return what the text marks as its final answer with `\boxed`, `####` or `<answer>`."""
    boxed = _BOXED.findall(text)
    if boxed:
        return ", ".join(dict.fromkeys(boxed)) or None
    marked = _FINAL_ANSWER.findall(text)
    if marked:
        return "".join(marked[-1]).strip() or None
    return None


def _normalize_spelling(answer: str) -> str:
    """Return the answer without what varies by accident: a final period or a capitalized word."""
    answer = _strip_quotes_and_period(answer)
    return answer.lower() if len(answer) > 3 and answer[1:].islower() else answer


def _find_ambiguous_keys(known: Iterable[str], key: Callable[[str], object]) -> set[object]:
    """Return the keys that several known answers share, as "mW" and "MW" do without case."""
    spellings = defaultdict(set)
    for answer in known:
        spellings[key(answer)].add(_normalize_spelling(answer))
    return {shared for shared, variants in spellings.items() if len(variants) > 1}


# Short text

_TEXT_TOKEN = re.compile(r"\d+(?:[.,:]\d+)+|\w+|\S")
_INNER_CAPITAL = re.compile(r"[a-z][A-Z]")
# A flag, a path or a wildcard among the words. There, case, spaces and a final period all count.
_COMMAND = re.compile(r"(?:^|\s)(?:--?[A-Za-z]|[.~]*/[\w.]|\*\.\w|\.\.?`?$)")
_EMPHASIZED_SUBJECT = re.compile(r"(\*\*.+?\*\*|`.+?`|\".+?\") (?:is|are|was) ")


def make_text_scorer(known: Sequence[str]) -> ScoreFunction:
    """Make a scorer that compares words and marks, ignoring case and the spacing around marks.

    The answer may be given in a sentence, unless the known answers are such sentences themselves.
    """
    affixes = _CommonAffixes(known)
    cores = {affixes.strip(answer) for answer in known}
    ambiguous = _find_ambiguous_keys(cores, _normalize_text)
    allows_explanation = all(len(_split_sentences(core)) == 1 for core in cores)
    allows_lead_in = not any(map(_LEAD_IN.search, cores))

    def is_same(part: str, target: str) -> bool:
        if _COMMAND.search(target) or _COMMAND.search(part):
            return part.strip("`").split() == target.strip("`").split()
        if _normalize_text(target) in ambiguous:
            return _normalize_spelling(part) == _normalize_spelling(target)
        return _normalize_text(part) == _normalize_text(target)

    def score(answer: str, expected: str) -> Score:
        target = _find_marked_answer(expected)
        if target is None:
            target = affixes.strip(expected)
        else:
            answer = _find_marked_answer(answer) or answer
        parts = _list_readings(
            answer, allows_explanation=allows_explanation, allows_lead_in=allows_lead_in
        )
        for part in parts:
            if is_same(affixes.strip(part), target):
                return Score(1, part.strip())
        return _right_or_wrong(parts[-1].strip(), is_right=False)

    return score


def _list_readings(answer: str, *, allows_explanation: bool, allows_lead_in: bool) -> list[str]:
    """Return the whole answer, and each part of it that could be the actual answer."""
    first, *later = _split_sentences(answer)
    announced = [sentence for sentence in later if _ANSWER_IS.search(sentence)]
    if announced and allows_lead_in:
        return [answer, _strip_lead_in(announced[-1]) or answer]
    if later:
        is_explanation = len(later[0].split()) > 2 and not _is_retracted(later)
        if not (allows_explanation and is_explanation):
            return [answer]
    parts = [answer, first]
    if allows_lead_in:
        subject = _EMPHASIZED_SUBJECT.match(first)
        if subject and not _NEGATION.search(first, subject.end()):
            parts.append(subject[1])
        parts.append(_strip_lead_in(first) or first)
    return parts


def _normalize_text(text: str) -> tuple[str, ...]:
    """Split a text into words and marks, in lower case unless a word has an inner capital."""
    tokens = _TEXT_TOKEN.findall(_strip_quotes_and_period(text))
    return tuple(token if _INNER_CAPITAL.search(token) else token.casefold() for token in tokens)


# Numbers

_SCALES = {
    "hundred": 10**2,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
    "千": 10**3,
    "万": 10**4,
    "亿": 10**8,
}
_SCALE = "|".join(_SCALES)
_CURRENCY = "[$€£¥]"
_NUMBER = re.compile(
    rf"""(?P<currency>{_CURRENCY})?(?P<sign>[-+]|minus\ |negative\ )?(?P<currency2>{_CURRENCY})?
    (?:(?P<whole>\d+)\ (?=\d+/))?
    (?P<digits>(?:(?:\d{{1,3}}(?:[,\ ]\d{{3}})+|\d+)(?:\.\d+)?|\.\d+)(?:e[-+]?\d{{1,3}})?)
    (?:\ ?/\ ?(?P<denominator>[1-9]\d*))?
    \ ?(?P<scale>{_SCALE})?(?P<percent>%)?""",
    re.VERBOSE | re.I,
)
# A number with all that is joined to it, so that the 5 of "2^5", "3 or 5" or "5x" is not taken.
_TERM = (
    rf"(?:minus |negative |sqrt\(|[-+\u221a\u00b1.]|{_CURRENCY}){{0,3}}\d+"
    rf"(?:e[-+]\d+)?{_WORD_CHARACTER}*(?: ?(?:{_SCALE}|\\?pi\b|\u03c0|squared|and a half))?%?"
)
_JOINER = r"\)? ?(?:[-+*/x\u00d7\u00f7^:,]|\*\*) ?\(?|\.|,? (?:or|and|to) (?:maybe )?| |\}\{|\^\{"
_EXPRESSION = re.compile(rf"(?<!{_WORD_CHARACTER}){_TERM}(?:(?:{_JOINER}){_TERM})*", re.I)
_ANSWER_IS = re.compile(r"(?:\banswer(?: is\b:?|\**:)|答案[是为:\uff1a])[\s*:]*", re.I)
_QUALIFIER_BEFORE = re.compile(
    r"(?:(?:\bnot|\bnever|n['\u2019]t|不是)(?: be| equal(?: to)?| think it is)?"
    r"|anything but|out of"
    r"|(?:more|less|greater|fewer) than|at (?:least|most)|(?<![-=>])[<>≤≥≠]=?|!="
    r"|\b[a-z] ?[-+/^]|[}^]\{)[ *]*$",
    re.I,
)
_OPERATOR_AFTER = re.compile(r" ?[-+*/^] ?[a-z]\b|\}\{")
_JOINED_UNIT = re.compile(r"(?<=\d)(?:[kcm]m|[km]?gs?|ml|lbs?|oz|ft|mph|min|hrs?|st|nd|rd|th)$")
# The result of a calculation. In "x2 = 5" or "f(3) = 5", the left side is part of the answer.
_RESULT = re.compile(
    r"[\d)%](?: [a-z]+)? ?[-+*/x\u00d7\u00f7^] ?[-$(]*\.?\d[\d.,]*%?\)* ?= ?([^=]+)$"
)
_NUMBER_CHARACTERS = str.maketrans("\u2212\u2013\u2012\uff0d\u00a0\u202f\u2009", "----   ")


class _Quantity(NamedTuple):
    value: Fraction
    unit: str  # a currency, a percent sign or nothing


def make_number_scorer(known: Sequence[str]) -> ScoreFunction:
    """Make a scorer that compares the final answer by value, or as text if it is no number."""
    affixes = _CommonAffixes(known)
    as_text = make_text_scorer(known)

    def score(answer: str, expected: str) -> Score:
        target = _find_expected_number(expected, affixes)
        if target is None:
            return as_text(answer, expected)
        stated = _find_stated_number(answer, affixes)
        if stated is None:
            return Score(0, None, "it has no number")
        return _right_or_wrong(stated, is_right=_is_same_number(stated, target))

    return score


def _find_expected_number(expected: str, affixes: _CommonAffixes) -> str | None:
    """Return the final answer, if it is marked as such or is the text's only result."""
    marked = _find_marked_answer(expected)
    if marked is not None:
        return marked
    candidates = [affixes.strip(expected), _ANSWER_IS.split(expected)[-1]]
    last_sentence = _split_sentences(expected)[-1]
    result = _RESULT.search(last_sentence)
    if result and not re.search(r"=.*(?:, |;|\band\b|\bor\b).*=", last_sentence):
        candidates.append(result[1])
    for candidate in candidates:
        is_a_code = re.match(r"0\d|\+|\d+ \d{3}|\d+[eE]\d", candidate)
        if _parse_quantity(candidate) and not is_a_code:
            return candidate
    return None


def _find_stated_number(answer: str, affixes: _CommonAffixes) -> str | None:
    """Return the expression that is marked as the answer, or else the last that is not denied."""
    marked = _find_marked_answer(answer)
    if marked is not None and (_BOXED.search(answer) or not re.match(r"\S*\d \w{3}", marked)):
        return marked
    text = affixes.strip(marked or answer).translate(_NUMBER_CHARACTERS)
    text = _strip_latex(text)
    first_line, _, rest = text.partition("\n")
    # A model that does not stop may go on to ask and answer further questions.
    if _NUMBER.fullmatch(first_line.strip()) and "?" in rest:
        text = first_line
    expressions = [match for match in _EXPRESSION.finditer(text) if not _is_qualified(match)]
    if not expressions:
        return None
    chosen = expressions[-1]
    announced = {match.end() for match in _ANSWER_IS.finditer(text)}
    for match in expressions:
        if match.start() in announced and not text[match.end() :].lstrip().startswith("="):
            chosen = match
    if _is_retracted(_split_sentences(text[chosen.start() :])[1:]):
        if chosen is expressions[-1]:
            return None
        chosen = expressions[-1]
    if not affixes.suffix:
        return _JOINED_UNIT.sub("", chosen[0])
    # All answers have one unit, so the same number in another unit is wrong.
    unit = re.match(r" ?(?:[^\W\d]|[°/])+", text[chosen.end() :])
    if unit and unit[0].strip() != _strip_quotes_and_period(affixes.suffix[0]):
        return chosen[0] + unit[0]
    return chosen[0]


def _is_qualified(number: re.Match[str]) -> bool:
    """Return whether a number is denied, a bound, or part of a formula."""
    text = number.string
    return bool(
        _QUALIFIER_BEFORE.search(text, max(number.start() - 20, 0), number.start())
        or _OPERATOR_AFTER.match(text, number.end())
        or _NEGATION_AFTER.match(text, number.end())
    )


def _strip_latex(text: str) -> str:
    text = re.sub(r"\\(?:left|right|[,!; ])|\\(?=[$%])", "", text).replace("{,}", ",")
    text = re.sub(r"\\[dt]frac", r"\\frac", text)
    text = re.sub(r"(?<=\d)(?=\\frac)", " ", text)
    text = re.sub(r"\\frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", text)
    text = re.sub(r"\\sqrt\{(\d+)\}", "\u221a\\1", text)
    return re.sub(r"\\text\{([^{}]*)\}", r"\1", text)


def _parse_quantity(text: str) -> _Quantity | None:
    """Parse a text that is one number, in any common notation."""
    text = _strip_latex(text.translate(_NUMBER_CHARACTERS)).strip().removesuffix(".")
    text = text.strip("*")
    if text.startswith("$") and text.endswith("$"):
        text = text.strip("$")
    number = _NUMBER.fullmatch(text.removesuffix("\u3002"))
    if number is None:
        return None
    value = Fraction(Decimal(re.sub("[, ]", "", number["digits"])))
    value /= Fraction(Decimal(number["denominator"] or 1))
    value += Fraction(Decimal(number["whole"] or 0))
    value *= _SCALES.get((number["scale"] or "").lower(), 1)
    if number["sign"] not in (None, "+"):
        value = -value
    return _Quantity(value, number["percent"] or number["currency"] or number["currency2"] or "")


def _is_same_number(stated: str, target: str) -> bool:
    first = _parse_quantity(stated)
    second = _parse_quantity(target)
    if first is None or second is None:
        stated_tokens = _TEXT_TOKEN.findall(_strip_latex(_strip_quotes_and_period(stated)))
        return stated_tokens == _TEXT_TOKEN.findall(_strip_latex(_strip_quotes_and_period(target)))
    units_differ = first.unit and second.unit and first.unit != second.unit
    return first.value == second.value and not units_differ


# Labels

_LIST_SEPARATOR = re.compile(r"\s*(?:[,;|\uff0c\u3001]\s*(?:and )?| and )\s*")
_FILLER = re.compile(r"sure|ok|okay|well|so|yes|no|hmm|never|always|indeed|\w+ly", re.I)


def make_label_scorer(known: Sequence[str]) -> ScoreFunction:
    """Make a scorer that compares the one label an answer gives. A denied label is not given."""
    labels = _LabelMatcher(known)

    def score(answer: str, expected: str) -> Score:
        if answer.strip() == expected.strip():
            return Score(1, expected)
        label = labels.find_in(answer)
        if label is None:
            return Score(0, _split_sentences(answer)[0], NO_LABEL_REASON)
        is_right = label == labels.match_exactly(expected)
        return _right_or_wrong(label, is_right=is_right, why="it is a different label")

    return score


class _LabelMatcher:
    """A task's labels, and the ways in which an answer can give one."""

    def __init__(self, known: Sequence[str]) -> None:
        self._affixes = _CommonAffixes(known)
        labels = {self._affixes.strip(label): label for label in dict.fromkeys(known)}
        items = [item for core in labels for item in set(_LIST_SEPARATOR.split(core))]
        self._are_lists = len(set(items)) < len(items)
        self._are_numbers = all(map(_parse_quantity, labels))
        ambiguous = _find_ambiguous_keys(labels, self._key)
        self._by_spelling = {_normalize_spelling(core): label for core, label in labels.items()}
        self._by_key = {
            self._key(core): label
            for core, label in labels.items()
            if self._key(core) not in ambiguous
        }
        longest_first = sorted(
            filter(None, map(_strip_quotes_and_period, labels)), key=len, reverse=True
        )
        choices = "|".join(map(_build_label_pattern, longest_first)) or "(?!)"
        edge = rf"{_WORD_CHARACTER}|[-+#/]"
        self._mention = re.compile(rf"(?<!{edge})(?<!\d\.)(?:{choices})(?!{edge}|\.\d)", re.I)

    def match_exactly(self, text: str) -> str | None:
        """Return the label that is all of the text."""
        core = self._affixes.strip(text)
        return self._by_key.get(self._key(core)) or self._by_spelling.get(_normalize_spelling(core))

    def find_in(self, answer: str) -> str | None:
        """Return the label that the answer gives, or None if it gives none or several."""
        label = self.match_exactly(answer)
        if label:
            return label
        if self._are_numbers:
            return self.match_exactly(_find_stated_number(answer, self._affixes) or "")
        sentences = _split_sentences(self._affixes.strip(answer))
        if self._are_lists:
            if _is_retracted(sentences[1:]):
                return None
            return self.match_exactly(sentences[0]) or self.match_exactly(
                _strip_lead_in(sentences[0]) or ""
            )
        denied: set[str] = set()
        for index, sentence in enumerate(sentences):
            if sentence.endswith(("?", "\uff1f")):
                continue
            affirmed, newly_denied = self._find_mentions(sentence)
            denied |= newly_denied
            affirmed |= set(filter(None, map(self._find_opposite, newly_denied)))
            if affirmed:
                later = sentences[index + 1 :]
                if len(affirmed) > 1 or affirmed & denied or self._is_undecided(sentence, later):
                    return None
                return affirmed.pop()
        return None

    def _key(self, core: str) -> tuple[str, ...]:
        text = re.sub(r"_|(?<=\w)-(?=\w)", " ", _strip_quotes_and_period(core).casefold())
        return tuple(sorted(_LIST_SEPARATOR.split(text))) if self._are_lists else (text,)

    def _find_mentions(self, sentence: str) -> tuple[set[str], set[str]]:
        """Return the labels that the sentence affirms, and those that it denies."""
        affirmed: set[str] = set()
        denied: set[str] = set()
        start = 0
        is_negated = False
        for mention in self._mention.finditer(sentence):
            clauses = _CLAUSE_END.split(sentence[start : mention.start()])
            is_negated = (is_negated and len(clauses) == 1) or bool(_NEGATION.search(clauses[-1]))
            start = mention.end()
            label = self.match_exactly(mention[0])
            if label is None:
                continue
            is_a_reply = mention[0].casefold() in ("yes", "no")  # as in "No it is not"
            if is_negated or (_NEGATION_AFTER.match(sentence, start) and not is_a_reply):
                denied.add(label)
            else:
                affirmed.add(label)
        return affirmed, denied

    def _find_opposite(self, label: str) -> str | None:
        """Return the label "not X" or "non X" for the label "X", if the task has one."""
        core = self._affixes.strip(label)
        return self.match_exactly(f"not {core}") or self.match_exactly(f"non {core}")

    def _is_undecided(self, sentence: str, later: Sequence[str]) -> bool:
        """Return whether the label is one of a list, or a later sentence takes it back."""
        if _is_retracted(later):
            return True
        if any(
            self.match_exactly(other) not in (None, self.match_exactly(sentence)) for other in later
        ):
            return True
        stated_later = {self.match_exactly(_strip_lead_in(other) or "") for other in later}
        if stated_later - {None} - self._find_mentions(sentence)[0]:
            return True
        masked = self._mention.sub("\0", sentence)
        if re.search(r"\0\W* or\b|\bor \W*\0", masked):
            return True
        items = _LIST_SEPARATOR.split(_strip_quotes_and_period(_strip_lead_in(masked) or masked))
        others = [item for item in items if item != "\0" and not _FILLER.fullmatch(item)]
        return "\0" in items and any(len(item.split()) == 1 for item in others)


def _build_label_pattern(label: str) -> str:
    pattern = "[ _-]".join(map(re.escape, re.split(r"[ _]|(?<=\w)-(?=\w)", label)))
    if len(label) == 1 and re.match(f"[{UNSPACED_SCRIPTS}]", label):
        return rf"(?<!\w){pattern}(?=的?(?!\w))"
    if len(label) <= 2 and label.isalpha() and label.isascii():
        # In "a good one" and "no idea", a short label is an ordinary word.
        return rf"(?<!['\u2019]){pattern}(?!['\u2019]| (?!(?:is|it|because|since|or|and)\b)\w)"
    return pattern


# SQL

_SQL_KEYWORD = (
    "select|insert|update|delete|create|with|alter|drop|replace|merge|truncate|begin|commit"
    "|rollback|explain|pragma|grant|revoke|declare|set|show|describe|use|call"
)
_SQL_STATEMENT = re.compile(
    r"\(*(?:select\s(?!the |your )(?:(?:(?!:\s).)*?\bfrom\b|\s*(?:[\d'(*]|\w+\())"
    r"|(?-i:SELECT\s.*?\bFROM\b)"
    r"|(?:insert|replace|merge)\s+(?:or \w+ )?into\b|update\s+\S+\s.*?\bset\b|delete\s+from\b"
    r"|(?:create|alter|drop|truncate)\s+(?:or replace |unique |temp\w* )?"
    r"(?:table|view|index|schema|database|trigger|function|procedure)\s"
    r"|with\s+(?:recursive\s+)?\w+\s*(?:\([^)]*\)\s*)?as\s*\(|begin(?: transaction)?;)",
    re.I | re.S,
)
_SQL_START = re.compile(
    rf"(?:^|(?<=[:`]))[ \t]*(?=\(*(?i:{_SQL_KEYWORD})\b)|(?<=[a-z] )(?=(?:SELECT|WITH)\b)", re.M
)
_SQL_TOKEN = re.compile(
    r"""(?P<comment>--[^\n]*|/\*.*?(?:\*/|\Z))
    |(?P<literal>'(?:[^']|'')*'|"[^"]*"|\$\$.*?\$\$)
    |(?P<end>;|\n\s*\n)
    |\d+\.\d+|\w+|<=|>=|<>|!=|\|\||\S""",
    re.VERBOSE | re.S,
)
_PROSE = re.compile(
    r"\s*(?!(?:From|Where|Join|Left|Inner|Group|Order|Having|Limit|Offset|Union|Intersect|Except"
    r"|And|Or|Commit|Rollback|Drop)\b)"
    r"(?:[*#]*[A-Z][a-z]|I |A |[^\x00-\x7f])"
)
_CODE_BLOCK = re.compile(r"```(?:\w*\n|sql )?(.*?)(?:```|\Z)", re.S)


def make_sql_scorer(_: Sequence[str]) -> ScoreFunction:
    """Make a scorer that compares SQL, ignoring comments, and case and spacing outside literals."""

    def score(answer: str, expected: str) -> Score:
        sql = _extract_sql(answer)
        is_right = _tokenize_sql(sql) == _tokenize_sql(_extract_sql(expected))
        return _right_or_wrong(sql, is_right=is_right)

    return score


def _extract_sql(text: str) -> str:
    """Return the SQL without the prose before and after it."""
    blocks = [block.strip() for block in _CODE_BLOCK.findall(text)]
    statements = [block for block in blocks if _SQL_START.search(block)]
    if statements:
        return "\n".join(dict.fromkeys(statements))
    for start in _SQL_START.finditer(text):
        rest = text[start.end() :]
        if _SQL_STATEMENT.match(rest) or not _PROSE.match(rest):
            text = rest.partition("`")[0] if text[: start.start()].endswith("`") else rest
            break
    for token in _SQL_TOKEN.finditer(text):
        prose_follows = token["end"] and _PROSE.match(text, token.end())
        if prose_follows and not _SQL_STATEMENT.match(text[token.end() :].lstrip()):
            return text[: token.start()].strip()
    return text.strip()


def _tokenize_sql(sql: str) -> list[str]:
    tokens = []
    for token in _SQL_TOKEN.finditer(sql):
        if token["literal"]:
            tokens.append(token[0])
        elif not token["comment"] and not token[0].isspace():
            tokens.append(token[0].casefold())
    return tokens[:-1] if tokens[-1:] == [";"] else tokens


def is_sql(answer: str) -> bool:
    """Return whether it begins as a statement. English can begin with "Select" too."""
    text = strip_code_fence(answer.strip())
    return bool(_SQL_STATEMENT.match(text)) and not _PROSE.match(text)


# JSON, free text and exact match


def make_json_scorer(known: Sequence[str]) -> ScoreFunction:
    """Make a scorer that gives the share of right fields, among those that either side has."""
    as_text = make_text_scorer(known)

    def score(answer: str, expected: str) -> Score:
        target = extract_json(expected)
        if target is None:
            return as_text(answer, expected)
        parsed = extract_json(answer)
        if parsed is None:
            return Score(0, None, "it has no valid JSON")
        extracted = json.dumps(parsed, ensure_ascii=False)
        answer_fields = dict(flatten_json(parsed))
        expected_fields = dict(flatten_json(target))
        names = expected_fields | answer_fields
        wrong = [name for name in names if answer_fields.get(name) != expected_fields.get(name)]
        if wrong:
            return Score(
                1 - len(wrong) / len(names), extracted, f"wrong fields: {', '.join(wrong)}"
            )
        # {"a.b": 1} has the same fields as {"a": {"b": 1}}.
        is_same = json.dumps(parsed, sort_keys=True) == json.dumps(target, sort_keys=True)
        return _right_or_wrong(extracted, is_right=is_same, why="its nesting differs")

    return score


def make_chrf_scorer(_: Sequence[str]) -> ScoreFunction:
    """Make a scorer that gives chrF, the overlap of character n-grams, from 0 to 1."""
    from sacrebleu.metrics.chrf import CHRF

    chrf = CHRF()
    return lambda answer, expected: Score(chrf.sentence_score(answer, [expected]).score / 100)


def make_exact_scorer(_: Sequence[str]) -> ScoreFunction:
    """Make a scorer that requires exactly the same characters."""
    return lambda answer, expected: _right_or_wrong(answer, is_right=answer == expected)


# Choosing a scorer

BUILT_IN: dict[str, Callable[[Sequence[str]], ScoreFunction]] = {
    LABEL_SCORER: make_label_scorer,
    "number": make_number_scorer,
    JSON_SCORER: make_json_scorer,
    "sql": make_sql_scorer,
    "text": make_text_scorer,
    CHRF_SCORER: make_chrf_scorer,
    "exact": make_exact_scorer,
}
_MIN_SHARE = 0.8
_SHORT_WORDS = 5  # A longer answer can be worded in many ways.
_SHORT_CHARACTERS = 40
_CHARACTERS_PER_WORD = {_HAN: 2, _KANA: 3, _SOUTHEAST_ASIAN: 4}


def choose_scorer(answers: Sequence[str]) -> str:
    """Return the name of the scorer for a task with these training answers.

    `sql` and `number` ignore part of an answer, so they have to fit every one. A task that they
    nearly fit gets a stricter scorer, because chrF gives a high score to a wrong result.
    """
    if not answers:
        return CHRF_SCORER
    affixes = _CommonAffixes(answers)

    def share(fits: Callable[[str], object]) -> float:
        return sum(bool(fits(answer)) for answer in answers) / len(answers)

    if share(_is_json) >= _MIN_SHARE:
        return JSON_SCORER
    sql = share(is_sql)
    if sql >= _MIN_SHARE:
        return "sql" if sql == 1 else "exact"
    if find_labels(answers):
        return LABEL_SCORER
    numbers = share(lambda answer: _find_expected_number(answer, affixes))
    if numbers >= _MIN_SHARE:
        return "number" if numbers == 1 else "text"
    if share(lambda answer: _is_short(affixes.strip(answer))) >= _MIN_SHARE:
        return "text"
    return CHRF_SCORER


def _is_json(answer: str) -> bool:
    return looks_like_json(answer) and parse_json_answer(answer) is not None


def _is_short(text: str) -> bool:
    """Return whether the text has few words. Numbers and symbols are not words."""
    spaced = re.sub(f"[{UNSPACED_SCRIPTS}]", " ", text).split()
    words: float = sum(bool(re.search(r"[^\W\d_]", word)) for word in spaced)
    for script, characters in _CHARACTERS_PER_WORD.items():
        words += len(re.findall(f"[{script}]", text)) / characters
    return words <= 1 or (words <= _SHORT_WORDS and len(text) <= _SHORT_CHARACTERS)
