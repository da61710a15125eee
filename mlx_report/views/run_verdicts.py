"""Which of a run's stored verdicts to show, and what to do next."""

from mlx_report.core.advice import Action
from mlx_report.core.formatting import counted
from mlx_report.core.metrics import VAL_NLL
from mlx_report.judge import logged
from mlx_report.judge.stored import evaluation, evaluations, has_prompts, measurement, verdict
from mlx_report.judge.verdict import Evaluation, Verdict
from mlx_report.store.events import NO_VERDICT
from mlx_report.store.run import Run
from mlx_report.store.weights import best_of, weights_at
from mlx_report.views.terminal import short_path
from mlx_report.views.verdicts import of_evaluation, statement
from mlx_report.views.wording import Statement


def of_run(run: Run, *, folder: str | None = None, with_private: bool = True) -> list[Statement]:
    """The verdict of its validations, and those of `mlx_report eval`.

    Args:
        folder: How a command names the run. By default, by its own folder.
        with_private: False leaves out commands and prompts.
    """
    folder = folder or short_path(run.path)
    statements, evaluated = [], evaluation(run)
    is_best = bool(evaluated and run.best and run.best.step == evaluated.step)
    found = verdict(run)
    if found and (same := evaluation(run, found.step)) and found == same.verdict:
        pass  # It is among those of `eval`, below.
    elif found is not None:
        label = "No verdict yet:" if found.outcome is None else "Verdict:"
        said = statement(label, found, "validation example")
        said = said._replace(words=said.words + which_weights(run, found))
        if not (evaluated and evaluated.task and is_best):
            said = _with_next_step(said, found, run, folder if with_private else None)
        statements.append(said)
    elif (start := measurement(run, VAL_NLL, 0)).leaked and not start:
        words = f"all {counted(start.leaked, 'validation row')} leaked from the training set"
        statements.append(Statement("No verdict:", words, "bad"))
    elif reasons := [
        note.message for note in run.journals.history().notes if note.kind == NO_VERDICT
    ]:
        statements.append(
            Statement("No verdict:", reasons[0] if with_private else "it cannot be measured")
        )
    elif (key := run.objective and run.objective.key) and logged.steps_of(run, key)[1:]:
        words = f"its first and its best report of {key} have no example in common"
        statements.append(Statement("No verdict:", words))
    for each in sorted(
        _not_outdated(list(evaluations(run))), key=lambda each: (not each.losses, not each.task)
    ):
        which = "" if run.best and run.best.step == each.step else f" of step {each.step:,}"
        statements += of_evaluation(each, which, with_private=with_private)
    return statements


def _not_outdated(stored: list[Evaluation]) -> list[Evaluation]:
    """Results with only the base as a control give way to fuller ones of the same rows."""
    pairs = [(each, each.losses or each.task) for each in stored]
    fuller = {(each.step, type(r), r.file) for each, r in pairs if r and r.controls}
    return [
        each
        for each, r in pairs
        if not r or r.controls or (each.step, type(r), r.file) not in fuller
    ]


def _with_next_step(said: Statement, found: Verdict, run: Run, folder: str | None) -> Statement:
    """`eval` is worth the wait for weights that beat the base."""
    can_be_scored = has_prompts(run) and best_of(run) and found.base.outcome != "worse"
    flags = ["--scorer", run.recipe.own_scorer] if run.recipe.own_scorer else []
    action = (
        Action.of("Next", "mlx_report", "eval", folder, *flags)
        if folder and can_be_scored
        else None
    )
    if not found.rests_on_loss:
        return said._replace(action=action)
    caveat = (
        "That rests on loss alone; `eval` scores the task."
        if action
        else "That rests on loss alone."
    )
    return said._replace(details=(*said.details, caveat), action=action)


def which_weights(run: Run, found: Verdict) -> str:
    """Words for after a verdict that is not of the run's best weights, as they are on disk."""
    if (best := best_of(run)) and best.step == found.step:
        return ""
    if found.step is not None and weights_at(run, found.step):
        return f" (the weights of step {found.step:,})"
    return f" (at step {found.step:,}, whose weights were not kept)"
