"""Answers, pairs and rewards, under mlx-lm-lora."""

import math

from ...core.formatting import encodable
from ...core.messages import UsageError
from ...core.metrics import DECIDING, VAL_ANSWER_LOSS, VAL_PREFERRED, VAL_REWARD
from ...core.recipe import REWARD_SCORER, Recipe
from ...data.leaks import table_of
from ...data.splits import read_split
from ...evaluation.held_out import Choice, prepare_exam
from ...evaluation.measure import losses_of
from ...evaluation.method import Method
from ...store.results import Losses
from ...trainers.protocol import LanguageModel
from ...writing.live_run import LiveRun
from ..judging import Judging, means_of, remember_rows, telling
from ..subject import ModelInTraining
from .examiner import Examiner, rows_to_take


class OfALanguageModel(Examiner):
    """The same held-out rows at each validation, as `eval` takes them."""

    def __init__(self, examinee: LanguageModel, recipe: Recipe, run: LiveRun) -> None:
        if recipe.goal is None:
            raise UsageError(f"the rows of {recipe.train_mode} have no answer to go by")
        self._deciding, self._model = DECIDING[recipe.goal], ModelInTraining(examinee.network)
        training = read_split(recipe, "train", examinee.tokenizer)
        own = [table_of(training, with_earlier_turns=True)] if training else []
        trained, _ = remember_rows(run, own, recipe.resume_adapter_file)
        method = Method.of(recipe, REWARD_SCORER if recipe.goal == "reward" else None)
        rows = Choice(split="valid", examples=rows_to_take(recipe))
        exam = prepare_exam(recipe, examinee.tokenizer, rows, trained, method)
        self._judging, self._file = (
            Judging(lambda: exam, self._model, run),
            encodable(run.masker.text(exam.source.name)),
        )

    def measure(self, step: int) -> dict[str, float]:
        exam, key = self._judging.exam, self._deciding.key
        with telling("measure the held-out rows"):
            examples = losses_of(self._model, exam.examples, exam.batching)
            if all(math.isfinite(each.nll) for each in examples):
                is_plain_text = not any(each.is_question for each in exam.examples)
                losses = Losses(
                    self._file, examples, is_plain_text=is_plain_text, left_out=exam.left_out
                )
                score = self._judging.keep(step, losses, scores=self._deciding is VAL_REWARD)
                if self._deciding is VAL_REWARD:
                    return {key: score}
                return means_of([VAL_PREFERRED, VAL_ANSWER_LOSS], examples, key)
        return {key: math.nan}

    def wants_the_best(self) -> bool:
        return self._judging.wants_the_blind()

    def end(self, step: int) -> None:
        self._judging.add_the_blind(step)
