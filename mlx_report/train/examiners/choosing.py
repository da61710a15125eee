"""The examiner that fits a training."""

from ...core.formatting import encodable
from ...core.messages import UsageError, describe, tell
from ...core.objective import VALIDATION_LOSS
from ...core.recipe import Recipe
from ...store.events import NO_VERDICT, Checked, Note
from ...trainers.protocol import LanguageModel, Training
from ...writing.live_run import LiveRun
from .examiner import Examiner
from .language import OfALanguageModel
from .pictures import OfPictures


def examiner_for(training: Training, recipe: Recipe, run: LiveRun) -> Examiner:
    """If there can be no verdict, the run says why, and goes by the trainer's own loss."""
    if training.examinee is None or run.info.rank != 0:
        return Examiner()
    try:
        examinee = training.examinee()
        if isinstance(examinee, LanguageModel):
            return OfALanguageModel(examinee, recipe, run)
        return OfPictures(examinee, recipe, run)
    except Exception as error:  # The trainer's own insides may have changed.
        why = str(error) if isinstance(error, UsageError) else describe(error)
    tell(f"this run will have no verdict: {why}")
    run.journal.append(Checked([Note(NO_VERDICT, encodable(run.masker.text(why)), "", False)]))
    if not recipe.monitor and recipe.goal != "reward":
        run.journal.amend_header(objective=VALIDATION_LOSS)
    return Examiner()
