"""Split a `text` row into the turns that it marks, so that leaks can be found by its prompt.

Each row is split by itself, so the result does not depend on the tokenizer or on other rows.
Each function returns no turns if the text is not marked in its way.
"""

import re
from collections.abc import Callable

from mlx_report.data.chat_markers import ROLES, has_chat_markers, split_turns

Turn = dict[str, str]

# <user>, </user>, <|user|>, <<user>>, [USER], [/USER], {{user}} and the like.
_TAG = re.compile(
    r"(?:<<?|\[\[?|\{\{|\u3010)[|\uff5c]?(?P<slash>/?)"
    r"(?P<name>[^\W\d][\w \u2581-]{0,30})"
    r"[|\uff5c]?(?:>>?|\]\]?|\}\}|\u3011):?"
)
_ROLES = {
    **ROLES,
    **dict.fromkeys(("usr", "question", "query", "prompt", "instruction", "input"), "user"),
    **dict.fromkeys(("asst", "answer", "response", "reply", "output", "completion"), "assistant"),
    "sys": "system",
}
_LABEL = re.compile(rf"(?:^|#{{1,4}} ?)({'|'.join(ROLES)}) ?:", re.IGNORECASE | re.MULTILINE)
_CLOSING_WORDS = frozenset({"end", "eos", "eot", "endoftext", "stop"})
_HTML = re.compile(r"html|head|title|body|div|span|h[1-6]|p|br|ul|ol|li|table|tr|td|em|strong|b|i")


def split_at_role_tags(text: str) -> list[Turn]:
    """Split at a model family's chat markers, or at tags that name the user and the assistant."""
    if has_chat_markers(text):
        turns = _cut_after_last_answer(split_turns(text, "user"))
        if turns:
            return turns
    roles = {_get_tag_role(tag["name"]) for tag in _TAG.finditer(text)}
    if not {"user", "assistant"} <= roles:
        return []
    return _cut_after_last_answer(_split_at_tags(text, _get_tag_role, first_role="system"))


def split_at_any_tags(text: str) -> list[Turn]:
    """Split at tags of any name. The last one that has text after it opens the answer."""
    names = [tag["name"] for tag in _TAG.finditer(text)]
    if not names or any(_HTML.fullmatch(name) for name in names):
        return []
    # A bracketed word in the middle of a document, such as "[sic]", marks no turn.
    names_an_answer = any(_get_tag_role(name) == "assistant" for name in names)
    if not (_TAG.match(text.lstrip()) or names_an_answer or "<|" in text):
        return []
    turns = _split_at_tags(text, str.casefold, first_role="")
    if len({turn["role"] for turn in turns}) < 2:
        return []
    answer_tag = turns[-1]["role"]
    for turn in turns:
        turn["role"] = "assistant" if turn["role"] == answer_tag else "user"
    return turns


def split_at_role_labels(prompt: str) -> list[Turn]:
    """Split a prompt at labels such as "User:" and "### Assistant:"."""
    preamble, *parts = _LABEL.split(prompt)
    if not parts:
        return []
    turns = [{"role": "system", "content": preamble}]
    for name, content in zip(parts[::2], parts[1::2], strict=True):
        turns.append({"role": ROLES.get(name.casefold(), "user"), "content": content})
    return [turn for turn in turns if turn["content"].strip()]


def _split_at_tags(
    text: str, get_role: Callable[[str], str | None], *, first_role: str
) -> list[Turn]:
    """Start a turn at each opening tag that has a role. Other opening tags stay in the text."""
    sections: list[tuple[str, list[str]]] = [(first_role, [])]
    start = 0
    for tag in _TAG.finditer(text):
        closes = tag["slash"] or _CLOSING_WORDS.intersection(_split_tag_name(tag["name"]))
        role = get_role(tag["name"])
        if closes or role:
            sections[-1][1].append(text[start : tag.start()])
            start = tag.end()
        if role and not closes:
            sections.append((role, []))
    sections[-1][1].append(text[start:])
    turns = [{"role": role, "content": " ".join(parts)} for role, parts in sections]
    return [turn for turn in turns if turn["content"].strip()]


def _get_tag_role(tag_name: str) -> str | None:
    return next((_ROLES[word] for word in _split_tag_name(tag_name) if word in _ROLES), None)


def _split_tag_name(tag_name: str) -> list[str]:
    return re.findall(r"[^\W_]+", tag_name.casefold())


def _cut_after_last_answer(turns: list[Turn]) -> list[Turn]:
    """Drop the turns after the last answer. Return no turns unless a prompt precedes it."""
    while turns and turns[-1]["role"] != "assistant":
        turns.pop()
    return turns if len(turns) > 1 else []
