"""Remove the punctuation of prose, and keep the marks that numbers, formulas and code need."""

import re
import unicodedata

_FULL_WIDTH_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_TO_ASCII = _FULL_WIDTH_TO_ASCII | str.maketrans(
    {
        **dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-"),
        **dict.fromkeys("\u2014\u2015", " - "),
        **dict.fromkeys("\u2018\u2019\u201a\u2039\u203a\u02bc", "'"),
        **dict.fromkeys("“”„«»「」『』《》", '"'),
        **dict.fromkeys("\u3002\u2026\u0964\u06d4", ". "),
        **dict.fromkeys("\u3001\u060c\u061b\u30fb", ", "),
        **dict.fromkeys("¿¡\u061f", "?"),
        **dict.fromkeys("\u00ad\u200b\ufeff", ""),
    }
)
_LETTER = r"[^\W\d_]"
_TWO_LETTERS = _LETTER * 2

# An assignment, a block, a call, an index, a relative path or arithmetic.
_CODE = re.compile(
    r"[={}`\\]|[(\[](?<=[A-Za-z0-9_'].)|\./|[+*^](?:(?<=[\w)].)|(?<=[\w)] .)) ?[\w(]"
)
# As in "guest-room", "covid-19", "e-mail" and "wait - why", but not "x-1", "2-3" or "ls -l".
_HYPHEN = re.compile(
    rf"-(?:(?<={_TWO_LETTERS}-)(?=\w)"
    rf"|(?<=\w-)(?=-?{_TWO_LETTERS})-?"
    rf"|(?<={_TWO_LETTERS} -)-?(?= +(?:{_LETTER}|\d+ {_TWO_LETTERS}))"
    rf"|(?<=^-)-?(?= +{_LETTER}))"
)
# As in "(and how)", "[urgent]" and "(2019)", but not "(1, 2)" or "[5]".
_BRACKETS = re.compile(rf"[(\[]({_TWO_LETTERS}[^()\[\]]*|\d{{4}})[)\]]")
_EMPHASIS = re.compile(rf"(?<![\w*)])(\*\*?)({_TWO_LETTERS}[^*]*)(?<! )\1(?![\w*(])")
_SLASH = re.compile(rf"/(?<={_TWO_LETTERS}/)(?={_TWO_LETTERS})")  # "and/or", but not "x/y"
_PROSE_MARK = re.compile(
    r"""[.,:;!?'"]
    (?<!\d[.,:](?=\d))        # 1.5, 1,000 and 12:30
    (?<!(?<!\w)\.(?=\d))      # .5
    (?<!\d!(?=\ ?[?/-]))      # a factorial
    """,
    re.VERBOSE,
)


def strip_punctuation(text: str) -> str:
    """Return the text without the marks that only punctuate it. Spacing is not preserved.

    A line of code or a formula loses only the hyphens in its words and its final mark, and a
    fenced code block loses nothing. A text that is all punctuation is returned as it is.
    """
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).translate(_TO_ASCII)
    parts = text.split("```")
    for index in range(0, len(parts), 2):
        parts[index] = "\n".join(map(_strip_line, parts[index].splitlines()))
    stripped = " ".join(parts)
    return stripped if stripped.strip() else text


def _strip_line(line: str) -> str:
    """Remove the punctuation of one line, more cautiously if it looks like code."""
    line = _HYPHEN.sub(" ", " ".join(line.split()))
    line = _EMPHASIS.sub(r"\2", line)
    if _CODE.search(line):
        return line.rstrip(".?")
    line = _BRACKETS.sub(r" \1 ", line)
    line = _SLASH.sub(" ", line)
    return _PROSE_MARK.sub(" ", line)
