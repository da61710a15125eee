"""Generate the base model's answers for `check --replay`."""

import contextlib
import functools
from collections.abc import Sequence

from mlx_report.data.chat_template import ChatTemplate
from mlx_report.evaluation.models import LoadedMLXModel, load_mlx_model
from mlx_report.evaluation.outputs import parse_output


class ReplayGenerator(contextlib.ExitStack):
    """Answers prompts greedily. It loads the model on first use, and frees it on exit."""

    def __init__(self, source: str, *, max_tokens: int, trusted: bool) -> None:
        super().__init__()
        self._source = source
        self._max_tokens = max_tokens
        self._trusted = trusted

    @functools.cached_property
    def _model(self) -> LoadedMLXModel:
        return self.enter_context(load_mlx_model("base", self._source, None, trusted=self._trusted))

    def answer(self, prompts: Sequence[str]) -> list[str | None]:
        """Return the answer to each prompt, without thinking, or None if it did not finish."""
        template = ChatTemplate(self._model.loaded.tokenizer)
        encoded = [
            template.encode_prompt([{"role": "user", "content": prompt}], enable_thinking=False)
            for prompt in prompts
        ]
        answers = self._model.complete(encoded, template.stop_tokens, self._max_tokens, "replay")
        return [
            self._decode(prompt, answer, template)
            for prompt, answer in zip(encoded, answers, strict=True)
        ]

    def _decode(self, prompt: list[int], answer: list[int], template: ChatTemplate) -> str | None:
        if len(answer) >= self._max_tokens:
            return None
        decode = template.tokenizer.decode
        raw: str = decode(answer)
        if not template.tokenizer.has_chat_template:  # It continues the prompt, spaces included.
            return raw if raw.strip() else None
        output = parse_output(raw, template, stopped=True, prompt_end=decode(prompt))
        return None if output.calls else output.text or None
