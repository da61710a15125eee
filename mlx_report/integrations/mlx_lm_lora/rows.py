"""Read mlx-lm-lora's data rows: preference pairs, and prompts for training on rewards."""

import functools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from mlx_report.integrations.patching import import_trainer
from mlx_report.utils.metrics import TrainingMode
from mlx_report.utils.training_config import TrainingConfig

_PAIR_KEYS = ("prompt", "chosen", "rejected")
_REQUIRED_KEYS = {"pairs": _PAIR_KEYS, "reward": ("prompt", "answer")}  # by training mode
_PLACEHOLDER_ANSWER = "-"  # Reward functions may not need a reference answer.


def is_preference_pair(record: Any) -> bool:
    """Return whether a record has a prompt, a chosen answer and a rejected answer."""
    return isinstance(record, Mapping) and record.keys() >= set(_PAIR_KEYS)


def extract_answer_text(value: Any) -> Any:
    """Return the text of an answer that is given as text, as a message or as a whole chat."""
    if isinstance(value, Mapping):
        return extract_answer_text(value.get("messages") or value.get("content"))
    if isinstance(value, list) and value:
        return extract_answer_text(value[-1])
    return value


class LmLoraDataset:
    """Preference pairs or reward prompts, with the interface of an mlx-lm dataset."""

    mask_prompt = True

    def __init__(self, records: Any, tokenizer: Any, settings: Mapping[str, Any]) -> None:
        self._records = records
        self._tokenizer = tokenizer
        self._settings = settings
        self.training_mode: TrainingMode | None = TrainingConfig.from_values(settings).training_mode

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Any:
        return self._records[index]

    @property
    def matches_training_mode(self) -> bool:
        """Whether the run trains on pairs or rewards, and the first record has the keys for it."""
        names = _REQUIRED_KEYS.get(self.training_mode or "")
        return names is not None and all(self._get_column(name) in self[0] for name in names)

    def _get_column(self, name: str) -> str:
        """Return the column that holds a field, which a setting like `prompt_feature` can name."""
        return str(self._settings.get(f"{name}_feature") or name)

    def standardize(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Convert a record to chat `messages`, plus the `rejected` message if it is a pair.

        Raises:
            KeyError: The record lacks a required column.
        """
        prompt = record[self._get_column("prompt")]
        turns = {}
        extra_fields = {}
        if self._get_column("system") in record:
            turns["system"] = record[self._get_column("system")]
        if self.training_mode == "reward":
            if "system" not in turns:
                turns["system"] = _get_default_system_prompt()
            answer = str(record[self._get_column("answer")]).strip() or _PLACEHOLDER_ANSWER
            turns |= {"user": str(prompt), "assistant": answer}
        else:
            chosen = record[self._get_column("chosen")]
            rejected = record[self._get_column("rejected")]
            if self._settings["train_mode"] == "orpo":  # The other modes use a list as it is.
                chosen = extract_answer_text(chosen)
                rejected = extract_answer_text(rejected)
            turns |= {"user": prompt, "assistant": chosen}
            extra_fields["rejected"] = {"role": "assistant", "content": rejected}
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        return {"messages": messages, **extra_fields}

    def process(self, record: Mapping[str, Any]) -> tuple[list[int], int]:
        """Return the tokens of the prompt with its chosen answer, and the prompt's length."""
        messages = self.standardize(record)["messages"]
        tokens = list(self._tokenizer.apply_chat_template(messages))
        prompt = self._tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)
        return tokens, len(prompt)


@functools.cache
def _get_default_system_prompt() -> str:
    """Return the system prompt that mlx-lm-lora gives to a reward row that has none."""
    datasets = import_trainer("mlx_lm_lora.trainer.datasets", "mlx-lm-lora")
    # This tokenizer returns the messages as they are, which reveals the prompt.
    echo_tokenizer = SimpleNamespace(apply_chat_template=lambda chat, **_: chat, encode=list)
    dataset = datasets.GRPODataset([{"prompt": "", "answer": ""}], echo_tokenizer)
    messages = dataset[0][0]
    return str(messages[0]["content"])
