"""Find and remove the chat markers of well-known model families, such as `[INST]`, in text."""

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
_BRACKET_ROLES = {"[INST]": "user", "[/INST]": "assistant", "<<SYS>>": "system", "<</SYS>>": "user"}
_CLOSING = (
    r"<\|(?:im_end|eot_id|end|return|endoftext|end_of_text|begin_of_text)\|>"
    r"|<end_of_turn>|<turn\|>|<bos>|<eos>|</s>"
)
_BLANK = r"(?:\s|\\n)"  # Some files have their newlines escaped twice.
_LEADING = re.compile(rf"(?:{_BLANK}|{_CLOSING}|<s>)*")
_TRAILING = re.compile(rf"(?:{_CLOSING})(?:{_BLANK}|{_CLOSING}|<s>)*$")
_LABEL = re.compile(r"(?:^|#+ ?|\n)(System|Human|User|Assistant):")
_MAX_ENDING_LENGTH = 100
_START = re.compile(r"\s*(?:(?:<s>|<bos>|<\|begin_of_text\|>)\s*)*")
_FIRST_LINE_BREAKS = re.compile(r"(?:[ \t]*(?:\r?\n|\\n))+| ")


def has_chat_markers(text: str) -> bool:
    """Return whether a text has a marker that opens a turn."""
    return ("<" in text or "[" in text) and bool(_OPENING.search(text))


def find_answer_markers(text: str) -> list[str]:
    """Return the markers in a text that open an assistant turn."""
    return [match[0] for match in _OPENING.finditer(text) if _get_role(match) == "assistant"]


def split_turns(text: str, first_role: str) -> list[dict[str, str]]:
    """Split a templated chat into the messages that are not empty.

    Only markers of the same family as the first one count, since a message may quote others.

    Args:
        first_role: The role of any text before the first marker.
    """
    turns = []
    role = first_role
    start = 0
    openings = list(_OPENING.finditer(text))
    for match in openings:
        if match.lastindex != openings[0].lastindex:
            continue
        turns.append({"role": role, "content": trim_turn(text[start : match.start()])})
        role = _get_role(match)
        start = match.end()
    turns.append({"role": role, "content": trim_turn(text[start:])})
    return [turn for turn in turns if turn["content"]]


def split_labelled_turns(prompt: str) -> list[dict[str, str]]:
    """Split a prompt such as "Human: … Assistant: … Human: … Assistant:" into messages.

    Returns:
        The messages, or an empty list unless the prompt holds an earlier assistant turn.
    """
    before, *parts = _LABEL.split(prompt)
    turns = [
        {"role": ROLES[name.lower()], "content": trim_turn(content)}
        for name, content in zip(parts[::2], parts[1::2], strict=True)
    ]
    has_earlier_answer = any(turn["role"] == "assistant" for turn in turns[:-1])
    if strip_markers(before) or not has_earlier_answer:
        return []
    return [turn for turn in turns if turn["content"]]


def get_first_turn(text: str) -> str:
    """Return the text before the first marker that opens a turn, trimmed at both ends."""
    match = _OPENING.search(text)
    return strip_markers(text[: match.start()] if match else text)


def strip_markers(text: str) -> str:
    """Remove whitespace and start or end tokens from both ends of a text."""
    return strip_end_tokens(_LEADING.sub("", text, count=1)).rstrip()


def trim_turn(text: str) -> str:
    """Trim the text between two markers. The indentation of its first line is kept."""
    if not strip_markers(text):
        return ""
    start = _FIRST_LINE_BREAKS.match(text)
    return strip_end_tokens(text[start.end() :] if start else text).rstrip()


def strip_end_tokens(text: str) -> str:
    """Remove the end tokens of well-known families from the end of a text."""
    ending = _TRAILING.search(text, max(len(text) - _MAX_ENDING_LENGTH, 0))
    if ending is None:
        return text
    body = text[: ending.start()]
    is_html = ending[0].startswith("</s>") and "<s>" in body
    return text if is_html else body


def strip_start_token(text: str) -> str:
    """Remove start tokens such as `<s>` from the beginning of a text."""
    start = _START.match(text)
    return text[start.end() :] if start and start[0].strip() else text


def strip_answer_marker(text: str) -> str:
    """Remove a marker that opens the assistant's turn from the start of an answer."""
    opening = _OPENING.match(text)
    if (
        opening
        and _get_role(opening) == "assistant"
        and not has_chat_markers(text[opening.end() :])
    ):
        return trim_turn(text[opening.end() :])
    return text


def is_templated(prompt: str) -> bool:
    """Return whether chat markers enclose a prompt, as opposed to being mentioned in it."""
    prompt = strip_start_token(prompt).strip()
    if not _OPENING.match(prompt):
        return False
    last = list(_OPENING.finditer(prompt))[-1]
    if _get_role(last) == "assistant":
        return not strip_markers(prompt[last.end() :])
    return strip_end_tokens(prompt) != prompt


def _get_role(opening: re.Match[str]) -> str:
    name = next(group for group in opening.groups() if group)
    return _BRACKET_ROLES.get(name) or ROLES.get(name.lower(), name)
