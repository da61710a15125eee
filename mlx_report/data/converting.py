"""From a record in any usual form, to rows that mlx-lm trains on as they were meant."""

import functools
from collections.abc import Mapping
from typing import Any

from ..trainers.lm_lora_rows import last_words
from .chats import Turn, as_chat, as_tools, as_words, from_json, is_a_chat
from .columns import Columns, Named, columns_in, unread_fields
from .markup import bare, has_markers, labelled_turns, turns_in
from .rows import Row, is_null
from .separators import separator_of
from .template import Template

_TOO_LONG_FOR_CHANCE = 30  # characters, for one field to be found in another


class Conversion:
    """All rows become chats, unless they are text and no mask is wanted.

    Attributes:
        text_key: That of the whole row, if the records are text whatever else they hold.
        answer_after: What the answers follow in `text` records.
        unused: The columns that have had a value, and are in no row.
    """

    def __init__(self, named: Named, template: Template, *, masks: bool) -> None:
        self._named, self._template, self._masks = named, template, masks
        self._columns_in = functools.lru_cache(64)(lambda keys: columns_in(keys, named))
        self.answer_after: str | None = None
        self.unused: dict[str, None] = {}
        self.text_key: str | None = None

    def columns_of(self, record: Any) -> Columns | None:
        if not isinstance(record, dict):
            return None
        if self.text_key in record:
            return Columns(text=self.text_key)
        return self._columns_in(tuple(record))

    def learn_from(self, records: list[Any], answer_after: str | None) -> None:
        """Whether they are text, and where its answers begin. Raises UsageError."""
        key, named = self._named.text_feature or "text", self._named
        whole = [each for each in records if isinstance(each.get(key), str)]
        features = (named.completion_feature or "completion", named.chat_feature or "messages")
        if named.flags or not whole or any(feature in whole[0] for feature in features):
            return
        self.answer_after = separator_of(
            [each[key] for each in whole], answer_after, self._template
        )
        rows = (Row.of({"text": each[key]}, self.answer_after) for each in whole)
        lacking = sum(map(bool, map(unread_fields, whole, rows)))
        if answer_after is not None or 2 * lacking < len(whole):
            self.text_key = key

    def rows(self, record: Any) -> list[dict[str, Any]]:
        """Under a mask, one for each turn of the assistant's. Raises TypeError."""
        if (columns := self.columns_of(record)) is None:
            lacks = "has no prompt and answer" if isinstance(record, dict) else "is no JSON object"
            raise TypeError(f"it {lacks}")
        filled = (key for key, value in record.items() if value not in (None, ""))
        self.unused |= dict.fromkeys(key for key in filled if key not in columns.used)
        if columns.text and not self._masks:
            return [{self._named.text_feature or "text": record[columns.text]}]
        row = Row(list(self.turns_of(record, columns)))
        tools = as_tools(record[columns.tools]) if columns.tools else []
        rows = row.up_to_each_answer() if self._masks else [row]
        key = self._named.chat_feature or "messages"
        return [{key: each.turns} | ({"tools": tools} if tools else {}) for each in rows]

    def turns_of(self, record: Mapping[str, Any], columns: Columns) -> list[Turn]:
        if columns.text:
            return self._in_text(record[columns.text])
        if columns.chat:
            turns = as_chat(from_json(record[columns.chat]))
        else:
            turns = _history(record[columns.history]) if columns.history else []
            is_composed = columns.prompt[0] == "prompt"
            turns += _side("user", [record[name] for name in columns.prompt], is_composed)
            turns += _side("assistant", [record[columns.answer or ""]])
        system = _side("system", [record[columns.system]])[0]["content"] if columns.system else None
        if system and {"role": "system", "content": system} not in turns:
            turns.insert(0, {"role": "system", "content": system})
        return [each for turn in turns for each in self._without_markers(turn)]

    def _in_text(self, text: Any) -> list[Turn]:
        row = Row.of({"text": text}, self.answer_after)
        if not row.asked:
            raise TypeError("it is plain text, with no prompt to mask. Leave out --mask-prompt")
        prompt, answer = (str(turn["content"]) for turn in row.turns)
        asked: list[Turn] = [*(labelled_turns(prompt) or turns_in(self._unframed(prompt), "user"))]
        return [*asked, {"role": "assistant", "content": self._unframed(answer)}]

    def _without_markers(self, turn: Turn) -> list[Turn]:
        content = turn["content"]
        if turn["role"] == "user" and content:
            content = self._without_the_frame(content)
        if not (content and self._template.has_markers(content)):
            return [turn | {"content": content}]
        if has_markers(content):
            return [*turns_in(content, turn["role"])]
        return [turn | {"content": self._unframed(content)}]

    def _unframed(self, text: str) -> str:
        """Without the model's own markers. Those of known families tell the roles, and stay."""
        if has_markers(text):
            return text
        text = self._without_the_frame(text)
        for marker in filter(None, [self._template.answer_marker, *self._template.markers]):
            text = text.replace(marker, "")
        return bare(text)

    def _without_the_frame(self, prompt: str) -> str:
        before, between = (part.strip() for part in self._template.frame[:2])
        if before and prompt.startswith(before) and prompt.rstrip().endswith(between):
            return prompt.rstrip().removeprefix(before).removesuffix(between).strip()
        return prompt


def _side(role: str, values: list[Any], is_composed: bool = False) -> list[Turn]:
    """A prompt's or an answer's turns. If the first value `is_composed`, it may hold the others."""
    earlier: list[Turn] = []
    if is_a_chat(values[0]):
        *earlier, last = as_chat(values[0])
        if not values[1:]:
            return [*earlier, last]
        role, values = last["role"], [last["content"], *values[1:]]
    if all(map(is_null, values)):
        return [{"role": role, "content": None}]
    texts: list[str] = []
    for value in values:
        is_data = role == "assistant" and isinstance(value, list) and not _has_typed_parts(value)
        (turn,) = as_chat([{"role": role, "content": as_words(value) if is_data else value}])
        text = turn["content"] or ""
        may_repeat = is_composed or len(text) > _TOO_LONG_FOR_CHANCE
        if text.strip() and not (may_repeat and any(text in each for each in texts)):
            texts.append(text)
    return [*earlier, {"role": role, "content": "\n\n".join(texts)}]


def _has_typed_parts(value: list[Any]) -> bool:
    return any(isinstance(each, dict) and each.get("type") == "text" for each in value)


def _history(value: Any) -> list[Turn]:
    """Earlier turns, as messages or as pairs."""
    earlier = from_json(value) or []
    if isinstance(earlier, list) and all(isinstance(p, list) and len(p) == 2 for p in earlier):
        earlier = [{"user": prompt, "assistant": answer} for prompt, answer in earlier]
    return as_chat(earlier) if earlier else []


class ForAMode(Conversion):
    """Pairs and prompts for rewards keep their fields. Only an answer that is a chat changes."""

    def columns_of(self, record: Any) -> Columns | None:
        return Columns() if isinstance(record, dict) else None

    def learn_from(self, records: list[Any], answer_after: str | None) -> None:
        """They are no text rows."""

    def rows(self, record: Any) -> list[dict[str, Any]]:
        if not isinstance(record, dict):
            raise TypeError("it is no JSON object")
        answers = {key: last_words(record[key]) for key in ("chosen", "rejected") if key in record}
        return [{key: value for key, value in record.items() if value is not None} | answers]
