"""The tasks on which a fine-tuned model should be no worse than its base.

`general_questions.jsonl` is model-written. Each question has a regular expression that a right
answer contains, in any case. No question contains its own answer, except those that ask for a
format.
"""

import re
from importlib import resources
from pathlib import Path

from msgspec import structs

from mlx_report.analysis.json_answers import looks_like_json
from mlx_report.analysis.verdict import Evaluation
from mlx_report.data.held_out import Sample
from mlx_report.data.leaks import RowHashes
from mlx_report.evaluation.built_in_scorers import Score, is_sql
from mlx_report.evaluation.datasets import Selection
from mlx_report.evaluation.models import LoadedMLXModel, Model
from mlx_report.evaluation.outputs import ModelOutput
from mlx_report.evaluation.pipeline import Predictions, predict, score
from mlx_report.evaluation.scorers import AUTOMATIC, Scorer
from mlx_report.evaluation.tasks import ScoringConfig, Task
from mlx_report.runs.results import Losses
from mlx_report.utils.messages import UsageError
from mlx_report.utils.training_config import TrainingConfig

GENERAL_QUESTIONS = Path(str(resources.files(__package__) / "general_questions.jsonl"))
_GENERAL_ANSWER_TOKENS = 40


def make_general_task(model: LoadedMLXModel, trained: list[RowHashes]) -> Task | None:
    """Return the general questions that were not trained on, or None without a chat template."""
    if not model.loaded.tokenizer.has_chat_template:
        return None
    config = TrainingConfig.from_values({"data": str(GENERAL_QUESTIONS), "shots": 0})
    try:
        dataset = model.dataset(config, Selection(examples=-1), trained)
    except UsageError:  # The template rejects a plain question, or all were trained on.
        return None
    dataset.source.name = "general questions"
    scoring = ScoringConfig(
        scorer=Scorer(name="pattern", function=_score_general_answer),
        max_tokens=_GENERAL_ANSWER_TOKENS,
        group_by="category",
    )
    return Task(dataset, scoring, "general questions")


def _score_general_answer(output: ModelOutput, sample: Sample) -> Score:
    """Score 1 if the answer has the question's pattern, and is not in a task's own format."""
    is_structured = bool(output.calls) or looks_like_json(output.text) or is_sql(output.text)
    if is_structured and sample.record["category"] != "format":
        return Score(0, why="it is a query, JSON or a tool call")
    is_right = re.search(sample.record["pattern"], output.text, re.IGNORECASE) is not None
    return Score(int(is_right))


def make_regression_task(
    model: LoadedMLXModel,
    training_config: TrainingConfig,
    selection: Selection,
    trained: list[RowHashes],
) -> Task:
    """Return the user's regression rows, with a scorer that is chosen by their own answers.

    Raises:
        UsageError: The rows cannot be read, or all were trained on.
    """
    # Nothing about the training's own rows applies, except the names of their fields.
    changes = {"data": selection.data, "hf_dataset": None, "train_mode": None, "shots": 0}
    config = training_config.with_changes(**changes, instruction=None, mask_prompt=None)
    dataset = model.dataset(config, selection, trained)
    for sample in dataset.samples:
        if sample.row.has_null_prompt:
            raise UsageError(f"{sample.place}: the prompt is null")
    return Task(dataset, ScoringConfig(scorer=AUTOMATIC), "regression rows")


def predict_retention(task: Task, model: Model) -> Predictions:
    """Generate answers or, for rows without prompts, compute losses."""
    return predict(task, model, losses=[] if task.questions else None)


def score_retention(task: Task, predictions: Predictions, base: Losses | None) -> Losses:
    """Score a model's predictions, together with those of its `base` unless it is the base."""
    base_evaluation = Evaluation(None, base, base.task) if base else None
    evaluation = score(task, predictions, base_evaluation)
    losses = evaluation.losses or Losses(task.dataset.source.name, [])
    return structs.replace(losses, task=evaluation.task)
