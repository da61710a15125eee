"""Detect a run that learned its training answers but no held-out ones, as when it is taught facts.

Validation then favours early weights, which know the fewest facts.
"""

from dataclasses import dataclass

from mlx_report.analysis.findings.commands import get_run_argument
from mlx_report.analysis.findings.curves import RunCurves
from mlx_report.analysis.findings.finding import Finding, rule
from mlx_report.analysis.stored_results import read_best_validation, read_validation, read_verdict
from mlx_report.analysis.verdict import Evaluation
from mlx_report.runs.results import TrainingFit
from mlx_report.runs.run import StoredRun
from mlx_report.runs.weights import Weights, find_weights_at_step
from mlx_report.utils.advice import Action, Advice
from mlx_report.utils.training_config import to_cli_args

# The last weights reproduce clearly more training answers if they gain both of these.
_MIN_GAINED_ROWS = 3
_MIN_GAINED_SHARE = 0.1
_MIN_MEMORIZED_SHARE = 0.5


@dataclass(frozen=True, kw_only=True)
class Memorization:
    """The weights of a run that reproduce the most training answers.

    Attributes:
        best_fit: That of the weights that validated best, if those are other weights.
    """

    weights: Weights
    fit: TrainingFit
    best_fit: TrainingFit | None = None

    def describe(self) -> str:
        """Return a sentence with the counts of reproduced answers."""
        counts = f"{self.fit.reproduced:,} of {self.fit.rows:,} sampled training answers"
        if self.best_fit is None:
            return f"The weights of step {self.weights.step:,} reproduce {counts}."
        return (
            f"The last weights reproduce {counts}, and those that validated best reproduce "
            f"{self.best_fit.reproduced:,}."
        )


def fails_to_generalize(validation: Evaluation) -> bool:
    """Return whether weights beat no baseline clearly, and miss most held-out answers.

    Class labels are never facts to memorize: a model that only recalls them has failed.
    """
    verdict = validation.verdict
    if verdict is None or verdict.is_worth_shipping or validation.losses is None:
        return False
    if verdict.setup is None or verdict.setup.has_labels:
        return False
    answers = [loss.answer for loss in validation.losses.tuned if loss.answer and not loss.leaked]
    return 2 * sum(answer.correct == answer.tokens for answer in answers) < len(answers)


def find_memorization(run: StoredRun) -> Memorization | None:
    """Return the weights that know a run's training answers, if it learned nothing general."""
    validation = read_best_validation(run)
    if validation is None or validation.step is None or run.status == "running":
        return None
    losses = read_validation(run, validation.step)
    if losses is None or losses.training_fit is None or not fails_to_generalize(validation):
        return None
    verdict = read_verdict(run)  # `eval` may have shown a gain, on more rows.
    if verdict is not None and verdict.is_worth_shipping:
        return None
    fit = losses.training_fit
    last = losses.last_training_fit
    min_gain = max(_MIN_GAINED_ROWS, _MIN_GAINED_SHARE * fit.rows)
    if last is not None and last.fit.reproduced - fit.reproduced >= min_gain:
        weights = find_weights_at_step(run, last.step)
        return Memorization(weights=weights, fit=last.fit, best_fit=fit) if weights else None
    if fit.reproduced < max(_MIN_GAINED_ROWS, _MIN_MEMORIZED_SHARE * fit.rows):
        return None
    weights = find_weights_at_step(run, validation.step)
    return Memorization(weights=weights, fit=fit) if weights else None


@rule("memorized", outranked_by=("divergence",))
def detect_memorization(run: StoredRun, curves: RunCurves) -> Finding | None:
    """Report a model that recalls its training answers, and shows no gain on held-out rows."""
    return report_memorization(run)


def report_memorization(run: StoredRun) -> Finding | None:
    """Return the finding about a run's memorized answers, if it has any."""
    memorization = find_memorization(run)
    if memorization is None:
        return None
    ship = Action.from_arguments(
        "To export what it has learned",
        "mlx_report",
        "ship",
        get_run_argument(run),
        "-o",
        "shipped",
    )
    return Finding(
        kind="memorized",
        step=memorization.weights.step,
        message=(
            "The model recalls training answers, but shows no clear gain on held-out rows. "
            f"{memorization.describe()}"
        ),
        advice=Advice.combine(
            "If you are teaching facts, that is expected: a held-out fact cannot be learned, so "
            "train again with none held out. If it should answer new questions, it has overfitted: "
            "check that each answer belongs to its prompt, and add rows.",
            suggest_training_on_all(memorization.weights),
            ship,
        ),
    )


def suggest_training_on_all(weights: Weights) -> Action:
    """Return the `check` command that writes the weights' data with nothing held out."""
    config = weights.training_config
    names = ("config", "model", "data", "mask_prompt", "batch_size", "max_seq_length")
    flags = to_cli_args({name: config.values.get(name) for name in names})
    command = ["mlx_report", "check", *flags, "--no-hold-out", "--write", "all-rows"]
    return Action.from_arguments("To put all rows into training", *command)
