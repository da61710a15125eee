"""Find placeholders that a template or a form letter left unfilled."""

import re

_NAME = r"[A-Za-z][\w .-]{0,40}"
_ANYWHERE = re.compile(rf"\{{\{{ ?{_NAME}\}}\}}")
# These are ordinary syntax in code and LaTeX.
_IN_PROSE = re.compile(
    rf"(?<![\w}}^/])\$?\{{[A-Za-z]\w{{2,40}}\}}|%\(\w+\)s|%[A-Z][A-Z_]{{2,40}}%|<<(?!SYS){_NAME}>>"
    r"|\b__[A-Z][A-Z_]{2,40}__|[\[<][A-Z]{2,20}(?:_[A-Z]{2,20})+[\]>]"
)
_CODE = re.compile(r"[`=\\]|</|\bf[\"']|\w\([\"']|\b(?:echo|import|return) ")
# Brackets have many other uses, so they count only around typical placeholder words.
_BRACKETED = re.compile(rf"[\[<]({_NAME})[\]>](?!\()")
_PLACEHOLDER_WORDS = re.compile(
    r"^(?:your|insert|enter) |(?:^|[ _])(?:name|company|date|address|email|phone|number|recipient"
    r"|customer|product|city|url|link|placeholder|here)$",
    re.IGNORECASE,
)
_OPENER = re.compile(r"[{\[<%]|__")


def has_placeholder(text: str) -> bool:
    """Return whether a text has `{{name}}`, `${name}`, `%NAME%`, `[Your Name]` or the like."""
    if not _OPENER.search(text):
        return False
    if "```" not in text and _ANYWHERE.search(text):
        return True
    if _CODE.search(text):
        return False
    if _IN_PROSE.search(text):
        return True
    return any(_PLACEHOLDER_WORDS.search(name) for name in _BRACKETED.findall(text))
