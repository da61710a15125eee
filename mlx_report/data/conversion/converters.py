"""Convert records in common formats to the rows that mlx-lm and mlx-lm-lora train on."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mlx_report.data.answer_separators import detect_separator
from mlx_report.data.chat_markers import (
    find_answer_markers,
    has_chat_markers,
    split_labelled_turns,
    split_turns,
    strip_start_token,
    trim_turn,
)
from mlx_report.data.chat_template import ChatTemplate
from mlx_report.data.chats import (
    Turn,
    is_chat,
    normalize_chat,
    normalize_tools,
    parse_if_json,
    to_text,
)
from mlx_report.data.columns import (
    ColumnMapping,
    ColumnOptions,
    add_metadata,
    detect_columns,
    detect_prompt_columns,
    find_unread_fields,
    is_task_field,
)
from mlx_report.data.conversion.documents import TextSplitter
from mlx_report.data.rows import (
    REPLAY_KEY,
    Row,
    find_prompt_end,
    is_null,
    is_replayed,
    make_exchange,
)
from mlx_report.data.template_faults import RowFault
from mlx_report.integrations.mlx_lm_lora.rows import extract_answer_text

_MARKERS_REMOVED = RowFault(
    "already_templated", "it contains chat markers or an end token, which are removed in the copy"
)
# mlx-lm-lora reads these if they are present, and would take a null for a value.
_MLX_LM_LORA_KEYS = ("prompt", "chosen", "rejected", "answer", "system", "type", "preference_score")


@dataclass
class ConvertedRecord:
    """The rows of one record, and the ways in which their text differs from the record's."""

    rows: list[dict[str, Any]] = field(default_factory=list)
    changes: list[RowFault] = field(default_factory=list)


class RowConverter:
    """Converts records to rows for supervised fine-tuning.

    All rows become chats, unless they are text and the prompt is not masked.

    Attributes:
        answer_after: The separator before the answer in `text` records.
        metadata: The columns that have had a value and are not trained on, with their new keys.
    """

    def __init__(
        self,
        column_options: ColumnOptions,
        template: ChatTemplate,
        splitter: TextSplitter,
        *,
        mask_prompt: bool,
    ) -> None:
        self._column_options = column_options
        self._template = template
        self._splitter = splitter
        self._mask_prompt = mask_prompt
        self._detect_columns = functools.lru_cache(64)(
            lambda keys: detect_columns(keys, column_options)
        )
        self._fixed_columns: ColumnMapping | None = None
        self.answer_after: str | None = None
        self.metadata: dict[str, str] = {}

    def find_columns(self, record: Any) -> ColumnMapping | None:
        """Return which of a record's columns to use, or None if that cannot be detected."""
        if not isinstance(record, dict):
            return None
        if self._fixed_columns and record.keys() >= self._fixed_columns.used_keys:
            return self._fixed_columns
        return self._detect_columns(tuple(record))

    def detect_text_rows(self, records: list[Any], answer_after: str | None) -> None:
        """Decide from the first records whether they are `text` rows, and find their separator.

        Raises:
            UsageError: None of the texts has `answer_after`.
        """
        key = self._column_options.get_key("text")
        with_text = [record for record in records if isinstance(record.get(key), str)]
        if self._column_options.flag_columns or not with_text:
            return
        other_formats = map(self._column_options.get_key, ("completion", "messages"))
        if any(other_key in with_text[0] for other_key in other_formats):
            return
        texts = [record[key] for record in with_text]
        separator = detect_separator(texts, answer_after, self._template)
        rows = [Row.from_fields({"text": text}, separator) for text in texts]
        num_incomplete = sum(
            1
            for record, row in zip(with_text, rows, strict=True)
            if find_unread_fields(record, row)
        )
        if answer_after is not None or 2 * num_incomplete < len(with_text):
            self._fixed_columns = ColumnMapping(text=key)
        columns = self.find_columns(with_text[0])
        if columns and columns.text:
            self.answer_after = separator

    def keep_complete_prompts(self, records: Iterable[Any]) -> None:
        """Use only `prompt` and `completion`, if no record's other columns add to its prompt."""
        prompt = self._column_options.get_key("prompt")
        completion = self._column_options.get_key("completion")
        optional = {"tools", "history"}
        for record in records:
            if not isinstance(record, dict):
                continue
            if prompt not in record or completion not in record or optional & record.keys():
                return
            row = Row.from_fields({"prompt": record[prompt], "completion": record[completion]})
            if find_unread_fields(record, row):
                return
        self._fixed_columns = ColumnMapping(prompt=(prompt,), answer=completion)

    def convert(self, record: Any) -> ConvertedRecord:
        """Convert a record to rows. With a masked prompt, each assistant turn gets a row.

        Raises:
            TypeError: The record cannot be converted. The message says why.
        """
        if not isinstance(record, dict):
            raise TypeError("it is not a JSON object")
        columns = self.find_columns(record)
        if columns is None:
            raise TypeError("it has no prompt and answer")
        if columns.text and is_replayed(record):
            converted = ConvertedRecord(rows=[self._convert_replayed_text(record[columns.text])])
        elif columns.text and not self._mask_prompt:
            converted = self._convert_to_text_rows(record[columns.text])
        else:
            converted = self._convert_to_chats(record, columns)
        in_text_row = bool(columns.text) and not self._mask_prompt
        trainer_keys = self._column_options.trainer_keys

        def is_reserved(key: str) -> bool:
            return key in trainer_keys or is_task_field(key, in_text_row=in_text_row)

        other_fields = {key: value for key, value in record.items() if key not in columns.used_keys}
        metadata = add_metadata({}, other_fields, is_reserved)
        self._record_metadata_keys(other_fields, metadata)
        converted.rows = [row | metadata for row in converted.rows]
        return converted

    def _record_metadata_keys(
        self, other_fields: Mapping[str, Any], new_keys: Iterable[str]
    ) -> None:
        """Remember the new key of each field that has a value, for the report."""
        for (key, value), new_key in zip(other_fields.items(), new_keys, strict=True):
            if value not in (None, "") and key != REPLAY_KEY:
                self.metadata[key] = new_key

    def _has_prompt(self, text: Any) -> bool:
        return bool(Row.from_fields({"text": text}, self.answer_after).prompt_turns)

    def _convert_replayed_text(self, text: Any) -> dict[str, Any]:
        """Convert a replayed `text` row, which follows the chat template and not the data."""
        if not self._mask_prompt or not isinstance(text, str):
            return {self._column_options.get_key("text"): text}
        key = self._column_options.get_key("messages")
        if has_chat_markers(text):
            return {key: split_turns(text, "user")}
        frame = self._template.frame
        if not frame.between or frame.between not in text:
            raise TypeError("it is a replayed text that does not follow this model's chat template")
        prompt, _, answer = text.partition(frame.between)
        before = frame.before.removeprefix(self._template.tokenizer.bos_token or "")
        answer = self._template.strip_end_tokens(answer)
        return {key: make_exchange(prompt.split(before, 1)[-1] if before else prompt, answer)}

    def _convert_to_text_rows(self, text: Any) -> ConvertedRecord:
        """Keep a text as one row, or split it if it is too long and has no prompt."""
        key = self._column_options.get_key("text")
        # An example that is cut in two would teach an answer without its prompt.
        if not isinstance(text, str) or self._has_prompt(text):
            return ConvertedRecord(rows=[{key: text}])
        pieces = self._splitter.split(text)
        changes = [RowFault("split_text")] if len(pieces) > 1 else []
        return ConvertedRecord(rows=[{key: piece} for piece in pieces], changes=changes)

    def _convert_to_chats(
        self, record: Mapping[str, Any], columns: ColumnMapping
    ) -> ConvertedRecord:
        """Convert a record to one chat or, with a masked prompt, to one for each answer."""
        changes = []
        if columns.text:
            turns = self._split_text_into_turns(record[columns.text])
        else:
            original = _read_prompt_turns(record, columns)
            if columns.answer:
                original += _make_turns("assistant", [record[columns.answer]])
            turns = [dict(new) for turn in original for new in self._template.strip_template(turn)]
            if turns != original:
                changes.append(_MARKERS_REMOVED)
        row = Row(list(turns))
        tools = normalize_tools(record[columns.tools]) if columns.tools else []
        extras = {"tools": tools} if tools else {}
        chats = row.split_at_answers() if self._mask_prompt else [row]
        key = self._column_options.get_key("messages")
        return ConvertedRecord(rows=[{key: chat.turns} | extras for chat in chats], changes=changes)

    def _split_text_into_turns(self, text: Any) -> list[Turn]:
        """Split a `text` row into a chat at its separator. Raises TypeError if it has none."""
        separator = self.answer_after or ""
        if not self._has_prompt(text):
            raise TypeError(
                "it is plain text, with no prompt to mask. Remove --mask-prompt, or select the "
                "answer with --answer-column"
            )
        text = strip_start_token(text)
        if find_answer_markers(separator):
            return [*split_turns(text, "user")]
        end = find_prompt_end(text, separator)
        answer = self._template.strip_end_tokens(trim_turn(text[end:]))
        prompt = self._template.strip_frame(text[:end]).rstrip(" ")
        prompt_turns = split_labelled_turns(prompt) or [{"role": "user", "content": prompt}]
        return [*prompt_turns, {"role": "assistant", "content": answer}]


def _read_prompt_turns(record: Mapping[str, Any], columns: ColumnMapping) -> list[Turn]:
    """Collect the system prompt, and either the whole chat or the history and the prompt."""
    if columns.chat:
        turns = normalize_chat(parse_if_json(record[columns.chat]))
    else:
        turns = _read_history(record[columns.history]) if columns.history else []
        turns += _make_turns("user", [record[name] for name in columns.prompt])
    if columns.system:
        system = _make_turns("system", [record[columns.system]])
        turns = [turn for turn in system if turn["content"] and turn not in turns] + turns
    return turns


def _make_turns(role: str, values: list[Any]) -> list[Turn]:
    """Make the turns of a prompt or an answer. Several values are joined with a blank line."""
    earlier: list[Turn] = []
    if is_chat(values[0]) and not _is_transcript_answer(role, values[0]):
        *earlier, last = normalize_chat(values[0])
        if len(values) == 1:
            return [*earlier, last]
        role = last["role"]
        values = [last["content"], *values[1:]]
    if all(map(is_null, values)):
        return [{"role": role, "content": None}]
    texts: list[str] = []
    for value in values:
        is_data = role == "assistant" and isinstance(value, list) and not _has_typed_parts(value)
        (turn,) = normalize_chat([{"role": role, "content": to_text(value) if is_data else value}])
        if turn["content"]:
            texts.append(turn["content"])
    return [*earlier, {"role": role, "content": "\n\n".join(texts)}]


def _is_transcript_answer(role: str, messages: list[Turn]) -> bool:
    """Return whether an answer is a transcript to learn as JSON, and not assistant turns."""
    return role == "assistant" and "speaker" in messages[0]


def _has_typed_parts(value: list[Any]) -> bool:
    return any(isinstance(part, dict) and part.get("type") == "text" for part in value)


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2


def _read_history(value: Any) -> list[Turn]:
    """Read earlier turns, given as messages or as pairs."""
    earlier = parse_if_json(value) or []
    if isinstance(earlier, list) and all(map(_is_pair, earlier)):
        earlier = [{"user": prompt, "assistant": answer} for prompt, answer in earlier]
    return normalize_chat(earlier) if earlier else []


class PreferenceRewardConverter(RowConverter):
    """Converts records to mlx-lm-lora's rows: preference pairs, or prompts for reward training."""

    def find_columns(self, record: Any) -> ColumnMapping | None:
        """Return the columns of a record's prompt, or None if it is not an object."""
        if not isinstance(record, dict):
            return None
        return detect_prompt_columns(record, self._column_options)

    def detect_text_rows(self, records: list[Any], answer_after: str | None) -> None:
        """Do nothing, since preference and reward rows have no `text` format."""

    def convert(self, record: Any) -> ConvertedRecord:
        """Convert a record to one row. Raises TypeError with the reason if that is impossible."""
        columns = self.find_columns(record)
        if columns is None:
            raise TypeError("it is not a JSON object")
        used_keys = columns.used_keys
        prompts = [_read_prompt_turns(record, columns)] if columns.chat or columns.prompt else []
        answers = {}
        for key in ("chosen", "rejected"):
            if key in record:
                *prompt, answer = _read_answer_turns(record[key])
                prompts.append(prompt)
                answers[key] = answer["content"]
                used_keys.add(key)
        row = _merge_prompts(prompts, self._column_options.get_key("prompt")) | answers
        answer_column = self._column_options.answer
        if answer_column:
            if answer_column not in record:
                raise TypeError(f"it has no {answer_column!r}")
            row["answer"] = record[answer_column]
            used_keys.add(answer_column)
        other_fields = {key: value for key, value in record.items() if key not in used_keys}
        return ConvertedRecord(rows=[self._add_other_fields(row, other_fields)])

    def _add_other_fields(
        self, row: dict[str, Any], other_fields: dict[str, Any]
    ) -> dict[str, Any]:
        """Move the non-null fields that mlx-lm-lora reads into the row. The rest are metadata."""
        for key in _MLX_LM_LORA_KEYS:
            if key in other_fields and key not in row:
                value = other_fields.pop(key)
                if value is not None:
                    row[key] = value
        metadata = add_metadata(
            {}, other_fields, lambda key: key in row or key in _MLX_LM_LORA_KEYS
        )
        self._record_metadata_keys(other_fields, metadata)
        return row | metadata


def _read_answer_turns(value: Any) -> list[Turn]:
    """Read one answer of a pair: text, a message, or a chat that ends with it."""
    if isinstance(value, str) and is_chat(parse_if_json(value)):
        value = parse_if_json(value)
    if isinstance(value, dict):
        if value.get("messages"):
            value = value["messages"]
        elif is_chat([value]):
            value = [value]
    if not is_chat(value):
        has_content = isinstance(value, dict) and list(value) == ["content"]
        content = to_text(extract_answer_text(value) if has_content else value)
        return [{"role": "assistant", "content": content}]
    turns = normalize_chat(value)
    if turns[-1]["role"] != "assistant" or turns[-1].get("tool_calls"):
        raise TypeError("it has a chosen or rejected chat that does not end with a text answer")
    return turns


def _merge_prompts(prompts: list[list[Turn]], key: str) -> dict[str, Any]:
    """Merge the prompt that a record gives with those that its answers repeat."""
    contents: dict[str, Any] = {}
    for turns in prompts:
        if [turn["role"] for turn in turns] not in ([], ["system"], ["user"], ["system", "user"]):
            raise TypeError("it has a multi-turn prompt, and mlx-lm-lora supports only one turn")
        for turn in turns:
            if contents.setdefault(turn["role"], turn["content"]) != turn["content"]:
                raise TypeError("its chosen and rejected answers have different prompts")
    if "user" not in contents:
        raise TypeError("it has no prompt. Select the prompt's column with --prompt-column")
    row = {key: contents["user"]}
    if "system" in contents:
        row["system"] = contents["system"]
    return row
