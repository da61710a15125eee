"""From a record in any usual form, to rows that mlx-lm trains on as they were meant."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mlx_report.data.answer_separators import separator_of
from mlx_report.data.chat_markers import (
    answer_markers,
    labelled_turns,
    split_turns,
    turn_content,
    without_start_token,
)
from mlx_report.data.chat_template import ChatTemplate
from mlx_report.data.chats import Turn, as_chat, as_tools, as_words, is_a_chat, parse_if_json
from mlx_report.data.columns import (
    ColumnMapping,
    Named,
    columns_in,
    is_task_field,
    prompt_columns_in,
    unread_fields,
    with_metadata,
)
from mlx_report.data.conversion.documents import TextSplitter
from mlx_report.data.rows import Row, is_null, prompt_end
from mlx_report.data.template_faults import Fault
from mlx_report.integrations.mlx_lm_lora.rows import extract_answer_text

_MARKERS_REMOVED = Fault(
    "already_templated", "it has chat markers or an end token of its own, which the copy removes"
)
# mlx-lm-lora reads these if they are present, and would take a null for a value.
_MODE_KEYS = ("prompt", "chosen", "rejected", "answer", "system", "type", "preference_score")


@dataclass
class Converted:
    """The rows of one record, and the ways in which their text differs from the record's."""

    rows: list[dict[str, Any]] = field(default_factory=list)
    changes: list[Fault] = field(default_factory=list)


class RowConverter:
    """All rows become chats, unless they are text and no mask is wanted.

    Attributes:
        answer_after: What the answers follow in `text` records.
        metadata: The columns that have had a value and are not trained on, with their new keys.
    """

    def __init__(
        self, named: Named, template: ChatTemplate, splitter: TextSplitter, *, masks: bool
    ) -> None:
        self._named = named
        self._template = template
        self._splitter = splitter
        self._masks = masks
        self._columns_in = functools.lru_cache(64)(lambda keys: columns_in(keys, named))
        self._fixed_columns: ColumnMapping | None = None
        self.answer_after: str | None = None
        self.metadata: dict[str, str] = {}

    def columns_of(self, record: Any) -> ColumnMapping | None:
        if not isinstance(record, dict):
            return None
        if self._fixed_columns and record.keys() >= self._fixed_columns.used:
            return self._fixed_columns
        return self._columns_in(tuple(record))

    def learn_from(self, records: list[Any], answer_after: str | None) -> None:
        """Decide whether the records are text, and where its answers begin. Raises UsageError."""
        key = self._named.feature("text")
        with_text = [record for record in records if isinstance(record.get(key), str)]
        if self._named.flags or not with_text:
            return
        if any(self._named.feature(name) in with_text[0] for name in ("completion", "messages")):
            return
        texts = [record[key] for record in with_text]
        separator = separator_of(texts, answer_after, self._template)
        rows = [Row.from_fields({"text": text}, separator) for text in texts]
        incomplete = sum(map(bool, map(unread_fields, with_text, rows)))
        if answer_after is not None or 2 * incomplete < len(with_text):
            self._fixed_columns = ColumnMapping(text=key)
        columns = self.columns_of(with_text[0])
        if columns and columns.text:
            self.answer_after = separator

    def keep_complete_prompts(self, records: Iterable[Any]) -> None:
        """Add no column to mlx-lm's own completions if every prompt already has its text."""
        prompt = self._named.feature("prompt")
        completion = self._named.feature("completion")
        optional = {"tools", "history"}
        for record in records:
            if not isinstance(record, dict):
                continue
            if prompt not in record or completion not in record or optional & record.keys():
                return
            row = Row.from_fields({"prompt": record[prompt], "completion": record[completion]})
            if unread_fields(record, row):
                return
        self._fixed_columns = ColumnMapping(prompt=(prompt,), answer=completion)

    def convert(self, record: Any) -> Converted:
        """Make a record's rows: under a mask, one for each turn of the assistant's.

        Raises:
            TypeError: The record cannot be converted. The message says why.
        """
        if not isinstance(record, dict):
            raise TypeError("it is no JSON object")
        columns = self.columns_of(record)
        if columns is None:
            raise TypeError("it has no prompt and answer")
        if columns.text and not self._masks:
            converted = self._text_rows(record[columns.text])
        else:
            converted = self._chat_rows(record, columns)
        in_text_row = bool(columns.text) and not self._masks
        trainer_keys = self._named.trainer_keys

        def is_reserved(key: str) -> bool:
            return key in trainer_keys or is_task_field(key, in_text_row=in_text_row)

        others = {key: value for key, value in record.items() if key not in columns.used}
        metadata = with_metadata({}, others, is_reserved)
        self._note_metadata(others, metadata)
        converted.rows = [row | metadata for row in converted.rows]
        return converted

    def _note_metadata(self, others: Mapping[str, Any], new_keys: Iterable[str]) -> None:
        for (key, value), new_key in zip(others.items(), new_keys, strict=True):
            if value not in (None, ""):
                self.metadata[key] = new_key

    def _text_rows(self, text: Any) -> Converted:
        key = self._named.feature("text")
        # An example that is cut in two would teach an answer without its prompt.
        if (
            not isinstance(text, str)
            or Row.from_fields({"text": text}, self.answer_after).prompt_turns
        ):
            return Converted(rows=[{key: text}])
        pieces = self._splitter.split(text)
        changes = [Fault("split_text")] if len(pieces) > 1 else []
        return Converted(rows=[{key: piece} for piece in pieces], changes=changes)

    def _chat_rows(self, record: Mapping[str, Any], columns: ColumnMapping) -> Converted:
        changes = []
        if columns.text:
            turns = self._turns_in_text(record[columns.text])
        else:
            original = _prompt_turns(record, columns)
            if columns.answer:
                original += _side("assistant", [record[columns.answer]])
            turns = [dict(new) for turn in original for new in self._template.untemplated(turn)]
            if turns != original:
                changes.append(_MARKERS_REMOVED)
        row = Row(list(turns))
        tools = as_tools(record[columns.tools]) if columns.tools else []
        extras = {"tools": tools} if tools else {}
        chats = row.split_at_answers() if self._masks else [row]
        key = self._named.feature("messages")
        return Converted(rows=[{key: chat.turns} | extras for chat in chats], changes=changes)

    def _turns_in_text(self, text: Any) -> list[Turn]:
        separator = self.answer_after or ""
        if not Row.from_fields({"text": text}, separator).prompt_turns:
            raise TypeError(
                "it is plain text, with no prompt to mask. Leave out --mask-prompt, "
                "or name the answer with --answer-column"
            )
        text = without_start_token(text)
        if answer_markers(separator):
            return [*split_turns(text, "user")]
        end = prompt_end(text, separator)
        answer = self._template.without_end_tokens(turn_content(text[end:]))
        prompt = self._template.without_frame(text[:end]).rstrip(" ")
        asked = labelled_turns(prompt) or [{"role": "user", "content": prompt}]
        return [*asked, {"role": "assistant", "content": answer}]


def _prompt_turns(record: Mapping[str, Any], columns: ColumnMapping) -> list[Turn]:
    """Collect the system prompt, and either the whole chat or the history and the prompt."""
    if columns.chat:
        turns = as_chat(parse_if_json(record[columns.chat]))
    else:
        turns = _history(record[columns.history]) if columns.history else []
        turns += _side("user", [record[name] for name in columns.prompt])
    if columns.system:
        system = _side("system", [record[columns.system]])
        turns = [turn for turn in system if turn["content"] and turn not in turns] + turns
    return turns


def _side(role: str, values: list[Any]) -> list[Turn]:
    """Make the turns of a prompt or an answer. Several values are joined with a blank line."""
    earlier: list[Turn] = []
    if is_a_chat(values[0]) and not _is_a_list_answer(role, values[0]):
        *earlier, last = as_chat(values[0])
        if len(values) == 1:
            return [*earlier, last]
        role = last["role"]
        values = [last["content"], *values[1:]]
    if all(map(is_null, values)):
        return [{"role": role, "content": None}]
    texts: list[str] = []
    for value in values:
        is_data = role == "assistant" and isinstance(value, list) and not _has_typed_parts(value)
        (turn,) = as_chat([{"role": role, "content": as_words(value) if is_data else value}])
        if turn["content"]:
            texts.append(turn["content"])
    return [*earlier, {"role": role, "content": "\n\n".join(texts)}]


def _is_a_list_answer(role: str, messages: list[Turn]) -> bool:
    """Tell an answer that is a transcript, as JSON, from the assistant's own turns."""
    return role == "assistant" and "speaker" in messages[0]


def _has_typed_parts(value: list[Any]) -> bool:
    return any(isinstance(part, dict) and part.get("type") == "text" for part in value)


def _history(value: Any) -> list[Turn]:
    """Read earlier turns, given as messages or as pairs."""
    earlier = parse_if_json(value) or []
    if isinstance(earlier, list) and all(isinstance(p, list) and len(p) == 2 for p in earlier):
        earlier = [{"user": prompt, "assistant": answer} for prompt, answer in earlier]
    return as_chat(earlier) if earlier else []


class ModeConversion(RowConverter):
    """Makes mlx-lm-lora's rows: one prompt, with a pair of answers or an answer for rewards."""

    def columns_of(self, record: Any) -> ColumnMapping | None:
        return prompt_columns_in(record, self._named) if isinstance(record, dict) else None

    def learn_from(self, records: list[Any], answer_after: str | None) -> None:
        """Do nothing, since these are no text rows."""

    def convert(self, record: Any) -> Converted:
        columns = self.columns_of(record)
        if columns is None:
            raise TypeError("it is no JSON object")
        used = columns.used
        prompts = [_prompt_turns(record, columns)] if columns.chat or columns.prompt else []
        answers = {}
        for key in ("chosen", "rejected"):
            if key in record:
                *prompt, answers[key] = _answer_turns(record[key])
                prompts.append(prompt)
                used.add(key)
        row = _mode_prompt(prompts, self._named.feature("prompt"))
        row |= {key: answer["content"] for key, answer in answers.items()}
        if self._named.answer:
            if self._named.answer not in record:
                raise TypeError(f"it has no {self._named.answer!r}")
            row["answer"] = record[self._named.answer]
            used.add(self._named.answer)
        others = {key: value for key, value in record.items() if key not in used}
        for key in _MODE_KEYS:
            if key in others and key not in row:
                value = others.pop(key)
                if value is not None:
                    row[key] = value
        metadata = with_metadata({}, others, lambda key: key in row or key in _MODE_KEYS)
        self._note_metadata(others, metadata)
        return Converted(rows=[row | metadata])


def _answer_turns(value: Any) -> list[Turn]:
    """Read one answer of a pair: text, a message, or a chat that ends with it."""
    if isinstance(value, str) and is_a_chat(parse_if_json(value)):
        value = parse_if_json(value)
    if isinstance(value, dict):
        value = value.get("messages") or ([value] if is_a_chat([value]) else value)
    if not is_a_chat(value):
        has_content = isinstance(value, dict) and list(value) == ["content"]
        content = as_words(extract_answer_text(value) if has_content else value)
        return [{"role": "assistant", "content": content}]
    turns = as_chat(value)
    if turns[-1]["role"] != "assistant" or turns[-1].get("tool_calls"):
        raise TypeError("it has a chosen or rejected chat that does not end with a text answer")
    return turns


def _mode_prompt(prompts: list[list[Turn]], key: str) -> dict[str, Any]:
    """Merge the prompt that a record gives with those that its answers repeat."""
    contents: dict[str, Any] = {}
    for turns in prompts:
        if [turn["role"] for turn in turns] not in ([], ["system"], ["user"], ["system", "user"]):
            raise TypeError("it has a prompt of several turns, and mlx-lm-lora takes only one")
        for turn in turns:
            if contents.setdefault(turn["role"], turn["content"]) != turn["content"]:
                raise TypeError("it has answers whose prompts differ")
    if "user" not in contents:
        raise TypeError("it has no prompt. Name its column with --prompt-column")
    row = {key: contents["user"]}
    if "system" in contents:
        row["system"] = contents["system"]
    return row
