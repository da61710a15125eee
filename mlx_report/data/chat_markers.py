"""Chat markers that people have written into their rows, in the styles of the usual families."""

import re

ROLES = {
    **dict.fromkeys(("user", "human", "customer", "client", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", "agent"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response"), "tool"),
}
_BAR = "[|\uff5c]"
_OPENING = re.compile(
    r"(?:<\|im_start\|>|<start_of_turn>|<\|turn>)(\w+)(?:<\|im_sep\|>)?"
    r"|<\|start_header_id\|>(\w+)<\|end_header_id\|>"
    r"|<\|start\|>(\w+)(?:<\|channel\|>final)?<\|message\|>"
    rf"|<{_BAR}((?i:system|user|assistant)){_BAR}>"
    r"|(\[/?INST\]|<</?SYS>>)"
)
_BRACKETS = {"[INST]": "user", "[/INST]": "assistant", "<<SYS>>": "system", "<</SYS>>": "user"}
_CLOSING = (
    r"<\|(?:im_end|eot_id|end|return|endoftext|end_of_text|begin_of_text)\|>"
    r"|<end_of_turn>|<turn\|>|<bos>|<eos>|</s>"
)
_BLANK = r"(?:\s|\\n)"  # Some files have their newlines escaped twice.
_LEADING = re.compile(rf"(?:{_BLANK}|{_CLOSING}|<s>)*")
_TRAILING = re.compile(rf"(?:{_CLOSING})(?:{_BLANK}|{_CLOSING}|<s>)*$")
_LABEL = re.compile(r"(?:^|#+ ?|\n)(System|Human|User|Assistant):")
_LONGEST_ENDING = 100
_START = re.compile(r"\s*(?:(?:<s>|<bos>|<\|begin_of_text\|>)\s*)*")
_FIRST_LINE_BREAKS = re.compile(r"(?:[ \t]*(?:\r?\n|\\n))+| ")


def has_markers(text: str) -> bool:
    return ("<" in text or "[" in text) and bool(_OPENING.search(text))


def answer_markers(text: str) -> list[str]:
    """Those that open a turn of the assistant's."""
    return [found[0] for found in _OPENING.finditer(text) if _role_of(found) == "assistant"]


def split_turns(text: str, first_role: str) -> list[dict[str, str]]:
    """Split a templated chat into the messages that are not empty.

    Only markers of the same family as the first one count, since a message may quote others.

    Args:
        first_role: The role of any text before the first marker.
    """
    turns, role, start = [], first_role, 0
    openings = list(_OPENING.finditer(text))
    for found in openings:
        if found.lastindex != openings[0].lastindex:
            continue
        turns.append({"role": role, "content": turn_content(text[start : found.start()])})
        role, start = _role_of(found), found.end()
    turns.append({"role": role, "content": turn_content(text[start:])})
    return [turn for turn in turns if turn["content"]]


def labelled_turns(prompt: str) -> list[dict[str, str]]:
    """Those of a prompt such as "Human: … Assistant: … Human: … Assistant:", if it has several."""
    before, *parts = _LABEL.split(prompt)
    turns = [
        {"role": ROLES[name.lower()], "content": turn_content(content)}
        for name, content in zip(parts[::2], parts[1::2], strict=True)
    ]
    is_a_chat = not bare(before) and any(turn["role"] == "assistant" for turn in turns[:-1])
    return [turn for turn in turns if turn["content"]] if is_a_chat else []


def get_first_turn(text: str) -> str:
    found = _OPENING.search(text)
    return bare(text[: found.start()] if found else text)


def bare(text: str) -> str:
    """Without the blanks and the markers at its ends."""
    return without_end_tokens(_LEADING.sub("", text, count=1)).rstrip()


def turn_content(text: str) -> str:
    """Trim the text between two markers. The indentation of its first line is kept."""
    if not bare(text):
        return ""
    start = _FIRST_LINE_BREAKS.match(text)
    return without_end_tokens(text[start.end() :] if start else text).rstrip()


def without_end_tokens(text: str) -> str:
    """Remove the end tokens of well-known families from the end of a text."""
    ending = _TRAILING.search(text, max(len(text) - _LONGEST_ENDING, 0))
    if ending is None:
        return text
    body = text[: ending.start()]
    is_html = ending[0].startswith("</s>") and "<s>" in body
    return text if is_html else body


def without_start_token(text: str) -> str:
    start = _START.match(text)
    return text[start.end() :] if start and start[0].strip() else text


def without_answer_marker(text: str) -> str:
    """Remove a marker that opens the assistant's turn from the start of an answer."""
    opening = _OPENING.match(text)
    if opening and _role_of(opening) == "assistant" and not has_markers(text[opening.end() :]):
        return turn_content(text[opening.end() :])
    return text


def is_templated(prompt: str) -> bool:
    """Tell a prompt that chat markers enclose from one that only mentions them."""
    prompt = without_start_token(prompt).strip()
    if not _OPENING.match(prompt):
        return False
    last = list(_OPENING.finditer(prompt))[-1]
    if _role_of(last) == "assistant":
        return not bare(prompt[last.end() :])
    return without_end_tokens(prompt) != prompt


def _role_of(opening: re.Match[str]) -> str:
    name = next(filter(None, opening.groups()))
    return _BRACKETS.get(name) or ROLES.get(name.lower(), name)
