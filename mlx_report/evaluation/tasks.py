"""What a model is asked to do: a dataset, a scorer, and the settings for generating."""

import functools
import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Self

from mlx_report.data.held_out import Sample
from mlx_report.evaluation.datasets import Dataset
from mlx_report.evaluation.scorers import AUTOMATIC, SCORER_NAMES, Scorer
from mlx_report.utils.messages import UsageError
from mlx_report.utils.training_config import REWARD_SCORER, TrainingConfig

_SPARE_TOKENS = 32  # A base model may write an introduction before its answer.
_MISSING_GROUP = "(none)"


@dataclass(frozen=True, kw_only=True)
class ScoringConfig:
    """How answers are generated and scored.

    Attributes:
        scorer: A built-in scorer's name, or any other scorer. With None, nothing is generated.
        max_tokens: With None, the limit follows from the expected answers.
        template_options: For the chat template. With None, prompts are as in training.
        max_questions: The most answers to generate. The rows are chosen by their content.
        group_by: The column of the data whose value is stored with each answer.
    """

    scorer: str | Scorer | None = None
    max_tokens: int | None = None
    template_options: dict[str, Any] | None = None
    max_questions: int | None = None
    group_by: str | None = None

    @classmethod
    def from_training_config(
        cls,
        training_config: TrainingConfig,
        scorer: str | Scorer | None,
        max_tokens: int | None = None,
    ) -> Self:
        """Check the settings, and load the scorer if it is the user's. Raises UsageError."""
        if (training_config.shots or 0) < 0:
            raise UsageError(f"--shots must be 0 or more, not {training_config.shots}")
        if max_tokens is not None and max_tokens < 1:
            raise UsageError(f"--max-tokens must be greater than 0, not {max_tokens}")
        if scorer == REWARD_SCORER:
            scorer = Scorer.from_rewards(training_config)
            max_tokens = max_tokens or scorer.max_tokens
        elif isinstance(scorer, str) and scorer not in SCORER_NAMES:
            scorer = Scorer.from_file(scorer)
        options = _parse_template_options(training_config.chat_template_config)
        return cls(scorer=scorer, max_tokens=max_tokens, template_options=options)


@dataclass(frozen=True)
class Task:
    """A dataset, and how the answers to its questions are scored.

    Attributes:
        label: What a progress bar calls its answers.
    """

    dataset: Dataset
    scoring: ScoringConfig = ScoringConfig()
    label: str = "answers"

    @functools.cached_property
    def questions(self) -> list[Any]:
        """The samples to generate answers for. Pairs have them only if a scorer is named."""
        scorer = self.scoring.scorer
        if scorer is None or (scorer == AUTOMATIC and self.dataset.training_mode == "pairs"):
            return []
        return _limit_questions(self.dataset.questions, self.scoring.max_questions)

    def count_skipped_leaks(self) -> int:
        """Count the samples that have no question because they leaked from the training set."""
        asked = {question.id for question in self.questions}
        return sum(sample.leaked and sample.id not in asked for sample in self.dataset.samples)

    def get_group(self, sample: Sample) -> str | None:
        """Return a sample's value in the `group_by` column, as text."""
        if self.scoring.group_by is None:
            return None
        value = sample.record.get(self.scoring.group_by)
        if value is None or value == "":
            return _MISSING_GROUP
        return (
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        )

    @functools.cached_property
    def scorer(self) -> Scorer:
        """The user's scorer, or a built-in one that is set up from the dataset's answers."""
        if isinstance(self.scoring.scorer, Scorer):
            return self.scoring.scorer
        training = [turn for row in self.dataset.training for turn in row.split_at_answers()]
        held_out = [question.row for question in self.questions]
        decode = self.dataset.template.tokenizer.decode
        return Scorer.from_built_in(self.scoring.scorer or "", training, held_out, decode)

    @property
    def longest_answer(self) -> int:
        """The tokens of the longest expected answer."""
        return max((len(question.answer_tokens) for question in self.questions), default=0)

    @functools.cached_property
    def max_tokens(self) -> int:
        """The limit for a generated answer: the user's, or one that fits the expected answers."""
        fitted = self.longest_answer * 3 // 2 + _SPARE_TOKENS
        return self.scoring.max_tokens or min(fitted, self.dataset.max_length)


def _limit_questions(questions: list[Sample], limit: int | None) -> list[Sample]:
    """Choose at most `limit` questions, from as many conversations as possible.

    The turns of a conversation count as one example, so a second turn adds less than a new row.
    """
    if limit is None or len(questions) <= limit:
        return questions
    chats = defaultdict(list)
    for index, question in enumerate(questions):
        chats[question.chat or question.id].append(index)
    # Each conversation begins at another turn, so that greetings are not all that is scored.
    ranked = sorted(
        ((position - number) % len(turns), index)
        for number, turns in enumerate(chats.values())
        for position, index in enumerate(turns)
    )
    return [questions[index] for index in sorted(index for _, index in ranked[:limit])]


def _parse_template_options(config: str | None) -> dict[str, Any] | None:
    if config is None:
        return None
    try:
        options = json.loads(config)
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise UsageError(
            "--chat-template-config must be a JSON object, such as '{\"enable_thinking\": false}'"
        )
    return options
