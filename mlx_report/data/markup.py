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


def has_markers(text: str) -> bool:
    return ("<" in text or "[" in text) and bool(_OPENING.search(text))


def answer_markers(text: str) -> list[str]:
    """Those that open a turn of the assistant's."""
    return [found[0] for found in _OPENING.finditer(text) if _role_of(found) == "assistant"]


def turns_in(text: str, first_role: str) -> list[dict[str, str]]:
    """The messages that are not empty. `first_role` is that of any text before a marker."""
    turns, role, start = [], first_role, 0
    for found in _OPENING.finditer(text):
        turns.append({"role": role, "content": bare(text[start : found.start()])})
        role, start = _role_of(found), found.end()
    turns.append({"role": role, "content": bare(text[start:])})
    return [turn for turn in turns if turn["content"]]


def labelled_turns(prompt: str) -> list[dict[str, str]]:
    """Those of a prompt such as "Human: … Assistant: … Human: … Assistant:", if it has several."""
    before, *parts = _LABEL.split(prompt)
    turns = [
        {"role": ROLES[name.lower()], "content": bare(content)}
        for name, content in zip(parts[::2], parts[1::2], strict=True)
    ]
    is_a_chat = not bare(before) and any(turn["role"] == "assistant" for turn in turns[:-1])
    return [turn for turn in turns if turn["content"]] if is_a_chat else []


def first_turn(text: str) -> str:
    found = _OPENING.search(text)
    return bare(text[: found.start()] if found else text)


def bare(text: str) -> str:
    """Without the blanks and the markers at its ends."""
    text = _LEADING.sub("", text, count=1)
    ending = _TRAILING.search(text, max(len(text) - _LONGEST_ENDING, 0))
    is_html = ending and ending[0].startswith("</s>") and "<s>" in text[: ending.start()]
    return (text[: ending.start()] if ending and not is_html else text).rstrip()


def _role_of(opening: re.Match[str]) -> str:
    name = next(filter(None, opening.groups()))
    return _BRACKETS.get(name) or ROLES.get(name.lower(), name)
