"""What a model has forgotten, in words: the general questions and the user's regression rows."""

from typing import Any

from mlx_report.analysis.retention import TOLERANCE, Retention
from mlx_report.analysis.verdict import Evaluation, Verdict
from mlx_report.utils.advice import Action
from mlx_report.utils.formatting import format_count, shorten_to_line
from mlx_report.utils.training_config import Role, TrainingConfig, to_cli_args
from mlx_report.views.verdicts import ScoreFormat
from mlx_report.views.wording import Statement

_REPLAYED_ROWS = 200
_MAX_QUOTE_LENGTH = 80
_TONES = {"worse": "bad", "no_worse": "good", "inconclusive": "plain"}


def should_suggest_ship(verdict: Verdict, retention: Evaluation) -> bool:
    """Return whether a model can be exported, beats its baselines, and has no regression."""
    regression = Retention.from_results(retention.regression)
    if regression is not None and regression.outcome == "worse":
        return False
    return verdict.is_worth_shipping and verdict.training_mode != "pictures"


def describe_retention(
    evaluation: Evaluation, config: TrainingConfig, *, with_private: bool = True
) -> list[Statement]:
    """Describe the general questions and the regression rows, if the evaluation has them.

    Args:
        config: The training's settings, for the command that prevents forgetting.
        with_private: Whether to include commands, file names and the model's answers.
    """
    statements = []
    general = Retention.from_results(evaluation.general)
    if general is not None:
        statement = _describe_general(general, with_private=with_private)
        if general.outcome == "worse" and with_private:
            statement = statement._replace(action=_suggest_replay(config))
        statements.append(statement)
    regression = Retention.from_results(evaluation.regression)
    if regression is not None:
        statements.append(_describe_regression(regression, with_private=with_private))
    return statements


def _describe_general(general: Retention, *, with_private: bool) -> Statement:
    text = f"{_format_before_and_after(general)}."
    details = []
    if general.outcome == "worse":
        details = _quote_example(general) if with_private else []
        details.append("That is fine if the model will only do this task.")
    elif general.is_base_too_weak:
        text += " The base model gets too few right to tell whether any were forgotten."
    elif general.outcome == "inconclusive":
        text += " The difference may be chance."
    return Statement("General questions:", text, _TONES[general.outcome], tuple(details))


def _describe_regression(regression: Retention, *, with_private: bool) -> Statement:
    result = regression.result
    score_format = ScoreFormat.for_metric(result.metric, regression.task)
    rows = format_count(result.examples, "row")
    if with_private:
        rows += f" of {regression.file}"
    outcome = regression.outcome
    text = (
        f"{outcome.replace('_', ' ')}. The {score_format.heading} is "
        f"{_format_before_and_after(regression)}, on {rows} (95% CI "
        f"{score_format.format_difference(result.interval)})."
    )
    details = []
    if outcome == "worse" and with_private:
        details = _quote_example(regression)
    elif regression.is_base_too_weak:
        details.append("The base model gets too few of them right to tell.")
    elif outcome == "inconclusive":
        details.append(
            f"These rows cannot rule out a drop of {TOLERANCE:.0%}. About 200 usually can."
        )
    return Statement("Regression rows:", text, _TONES[outcome], tuple(details))


def _format_before_and_after(retention: Retention) -> str:
    result = retention.result
    format_value = ScoreFormat.for_metric(result.metric, retention.task).format_value
    return f"{format_value(result.value)} before, {format_value(result.tuned)} after"


def _quote_example(retention: Retention) -> list[str]:
    """Return a sentence with an answer that the fine-tune broke, if there is one."""
    broken = retention.broken
    if not broken:
        return []
    prompt = shorten_to_line(broken[0].prompt, _MAX_QUOTE_LENGTH)
    answer = shorten_to_line(broken[0].tuned.text, _MAX_QUOTE_LENGTH)
    return [f'Asked "{prompt}", it now answers "{answer}".']


def quote_general_example(evaluation: Evaluation) -> str | None:
    """Return a general question that the model no longer answers. Its answer may be private."""
    general = Retention.from_results(evaluation.general)
    if general is None or general.outcome != "worse" or not general.broken:
        return None
    return general.broken[0].prompt


def _suggest_replay(config: TrainingConfig) -> Action | None:
    """Return the command that mixes the base model's own answers into the training data."""
    if not config.data or config.hf_dataset or config.training_mode != "answers":
        return None
    settings = config.values_with_role(Role.EXAMPLES)
    flags = {name: settings.get(name) for name in ("model", "data", "mask_prompt", "answer_after")}
    flags |= {"replay": _REPLAYED_ROWS, "write": f"{config.data.rstrip('/')}-replay"}
    lead = (
        "To prevent forgetting, train on a copy of the data with the base model's answers mixed in"
    )
    return Action.from_arguments(lead, "mlx_report", "check", *to_cli_args(flags))


def retention_to_json(evaluation: Evaluation) -> dict[str, Any]:
    """Return the keys `general` and `regression`. One that was not measured is None."""
    results = {"general": evaluation.general, "regression": evaluation.regression}
    return {name: _to_json(Retention.from_results(result)) for name, result in results.items()}


def _to_json(retention: Retention | None) -> dict[str, Any] | None:
    if retention is None:
        return None
    result = retention.result
    return {
        "examples": result.examples,
        "score": result.tuned,
        "base_score": result.value,
        "outcome": retention.outcome,
        "interval": list(result.interval),
        "scorer": retention.task.scorer if retention.task else "loss",
        "broken": sorted(sample.line for sample in retention.broken),
    }
