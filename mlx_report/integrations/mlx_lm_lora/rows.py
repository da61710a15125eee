"""All that we assume of mlx-lm-lora's rows: pairs of answers, and prompts for rewards."""

import functools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from mlx_report.integrations.patching import import_trainer
from mlx_report.utils.metrics import TrainingMode
from mlx_report.utils.training_config import TrainingConfig

_PAIR = ("prompt", "chosen", "rejected")
_NO_ANSWER = "-"  # Reward functions may need none.


def is_a_pair(record: Any) -> bool:
    return isinstance(record, Mapping) and record.keys() >= {*_PAIR}


def extract_answer_text(value: Any) -> Any:
    """Of an answer that is given as a message, or as the whole chat."""
    if isinstance(value, Mapping):
        return extract_answer_text(value.get("messages") or value.get("content"))
    return extract_answer_text(value[-1]) if isinstance(value, list) and value else value


class ModeRows:
    """It stands where a data set of mlx-lm's would."""

    mask_prompt = True

    def __init__(self, records: Any, tokenizer: Any, settings: Mapping[str, Any]) -> None:
        self._records, self._tokenizer, self._settings = records, tokenizer, settings
        self.training_mode: TrainingMode | None = TrainingConfig.from_values(settings).training_mode

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Any:
        return self._records[index]

    @property
    def are_the_modes(self) -> bool:
        """Whether the first record is of the kind that the way of training takes."""
        needed = {"pairs": _PAIR, "reward": ("prompt", "answer")}.get(self.training_mode or "")
        return needed is not None and all(self._key(name) in self[0] for name in needed)

    def _key(self, name: str) -> str:
        return str(self._settings.get(f"{name}_feature") or name)

    def standardize(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """A chat, with a pair's `rejected` answer beside it. Raises KeyError."""
        prompt, others = record[self._key("prompt")], {}
        turns = {"system": record[key]} if (key := self._key("system")) in record else {}
        if self.training_mode == "reward":
            turns = turns or {"system": _usual_system_prompt()}
            answer = str(record[self._key("answer")]).strip() or _NO_ANSWER
            turns |= {"user": str(prompt), "assistant": answer}
        else:
            answers = [record[self._key(name)] for name in _PAIR[1:]]
            is_orpo = self._settings["train_mode"] == "orpo"  # The others take a list as it is.
            chosen, rejected = map(extract_answer_text, answers) if is_orpo else answers
            turns |= {"user": prompt, "assistant": chosen}
            others = {"rejected": {"role": "assistant", "content": rejected}}
        chat = [{"role": role, "content": content} for role, content in turns.items()]
        return {"messages": chat, **others}

    def process(self, record: Mapping[str, Any]) -> tuple[list[int], int]:
        """The tokens of the prompt with its first answer, and how many are the prompt's."""
        chat, tokens_of = self.standardize(record)["messages"], self._tokenizer.apply_chat_template
        return list(tokens_of(chat)), len(tokens_of(chat[:-1], add_generation_prompt=True))


@functools.cache
def _usual_system_prompt() -> str:
    """The one that it gives a row without any, as it shows to a tokenizer that only listens."""
    datasets = import_trainer("mlx_lm_lora.trainer.datasets", "mlx-lm-lora")
    listener = SimpleNamespace(apply_chat_template=lambda chat, **_: chat, encode=list)
    return str(datasets.GRPODataset([{"prompt": "", "answer": ""}], listener)[0][0][0]["content"])
