"""The order of an evaluation: each base model, and then its adapters, one in memory at a time."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import structs

from ..core.digest import digest
from ..core.messages import UsageError, tell
from ..core.metrics import NLL
from ..core.recipe import REWARD_SCORER, Recipe
from ..core.settings import Role
from ..data.trained import trained_rows
from ..judge.verdict import Evaluation
from ..store.results import Basis, Drift
from ..store.weights import Weights
from . import drift
from .candidate import candidate
from .exam import Baseline, Exam
from .held_out import Choice, is_validation_of, prepare_exam
from .method import Method
from .scorers import AUTOMATIC, Scorer
from .storable import storable


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    """The flags of `mlx_report eval`.

    Attributes:
        settings: Those of the launcher's that replace the recorded ones, unless they are None.
        generates: None answers the prompts if there are any.
    """

    settings: dict[str, Any] = field(default_factory=dict)
    rows: Choice = field(default_factory=Choice)
    generates: bool | None = None
    scorer: str | Scorer | None = None
    max_tokens: int | None = None
    drift_prompts: list[str] = field(default_factory=list)
    drift_source: str = ""
    trust_remote_code: bool = False


@dataclass(frozen=True)
class Result:
    """How one model did. A base model has no `adapter`, and is compared with itself.

    Attributes:
        is_as_trained: The adapter was scored on the very model that it was trained on.
        base: The name of an adapter's base; for a base, its model and how it is scored.
    """

    name: str
    path: str
    exam: Exam
    evaluation: Evaluation
    adapter: Weights | None = None
    is_as_trained: bool = True
    base: str = ""


@dataclass(frozen=True)
class _Base:
    """All that a base model's adapters are compared with."""

    result: Result
    basis: Basis
    baseline: Baseline
    references: list[drift.Reference]


def evaluate(adapters: list[Weights], options: EvalOptions) -> Iterator[Result]:
    """The base models' results, and then each adapter's as soon as it is complete.

    Raises:
        UsageError: A model or the data cannot be had, or the scorer fails.
    """
    recipes = [recipe_for(adapter, adapters, options) for adapter in adapters]
    examiner = Examiner(adapters, options)
    bases = [examiner.base_for(recipe) for recipe in recipes]
    if not examiner.trained.is_on_record:
        tell("no record shows that these rows were held out when the weights were trained")
    yield from (base.result for base in examiner.bases)
    yield from map(examiner.score, adapters, recipes, bases)


def recipe_for(adapter: Weights, adapters: list[Weights], options: EvalOptions) -> Recipe:
    """What a whole model does not record, it borrows from the other adapters."""
    given = {name: value for name, value in options.settings.items() if value is not None}
    own = adapter.recipe.values | given
    others = [each.recipe.values | own for each in adapters if not each.is_whole_model]
    if adapter.is_whole_model and others:
        if len({(each.get("model"), each.get("mask_prompt")) for each in others}) > 1:
            raise UsageError(
                f"the adapters beside {adapter.path} differ in base model or masking. Choose its "
                "own with --model and --mask-prompt or --no-mask-prompt, or name fewer"
            )
        own = others[0]
    recipe = Recipe.of(own)
    if not recipe.model:
        raise UsageError(f"{adapter.path} does not name its base model. Give --model")
    return recipe


class Examiner:
    """Scores all in one way, on the same rows: those that none of the adapters was trained on.

    Raises:
        UsageError: A setting cannot be used, or the rows that were trained on cannot be told.
    """

    def __init__(self, adapters: list[Weights], options: EvalOptions) -> None:
        self._options, self._trusted = options, options.trust_remote_code
        self._method = _method_for([recipe_for(a, adapters, options) for a in adapters], options)
        self.trained, self._rivals = trained_rows(adapters, options.rows.data), len(adapters)
        self._by_settings: dict[str, _Base] = {}
        self.bases: list[_Base] = []

    def base_for(self, recipe: Recipe) -> _Base:
        key = digest(recipe.given(Role.EXAMPLES))
        if key not in self._by_settings:
            self._by_settings[key] = self._score_base(recipe)
        return self._by_settings[key]

    def exam(self, tokenizer: Any, recipe: Recipe) -> Exam:
        return prepare_exam(
            recipe, tokenizer, self._options.rows, self.trained.tables, self._method
        )

    def _score_base(self, recipe: Recipe) -> _Base:
        options, name = self._options, f"base {len(self.bases) + 1}" if self.bases else "base"
        with candidate(name, recipe.model, None, trusted=self._trusted) as model:
            exam = self.exam(model.tokenizer, recipe)
            if self.bases:
                _check_same_rows(exam, self.bases[0].result.exam)
            else:
                _check_questions(exam, options)
            basis, baseline = model.basis(exam.rows), exam.baseline(model)
            for earlier in self.bases:
                if (earlier.basis.base, earlier.baseline.losses.tuned) == (
                    basis.base,
                    baseline.losses.tuned,
                ):
                    return earlier
            evaluation = exam.put_to(model, baseline, basis)
            prompts = options.drift_prompts
            references = drift.references(model, prompts, exam.batching) if prompts else []
        masking = "prompts masked" if exam.is_masked else "prompts included"
        about = f"{recipe.model}, {masking}, up to {exam.batching.max_length:,} tokens"
        result = Result(name, recipe.model, exam, evaluation, base=about)
        self.bases.append(_Base(result, basis, baseline, references))
        return self.bases[-1]

    def score(self, adapter: Weights, recipe: Recipe, base: _Base) -> Result:
        is_whole = adapter.is_whole_model
        source = (str(adapter.file), None) if is_whole else (recipe.model, adapter)
        with candidate(adapter.name, *source, trusted=self._trusted) as model:
            exam = self.exam(model.tokenizer, recipe) if is_whole else base.result.exam
            evaluation = exam.put_to(model, base.baseline, model.basis(exam.rows))
            is_sound = math.isfinite(evaluation.figures()[NLL])
            has_its_tokens = evaluation.losses and evaluation.losses.share_their_tokens
            if base.references and is_sound and has_its_tokens:
                moved = drift.by_prompt(model, base.references)
                found = storable(Drift(self._options.drift_source, moved, model.basis()))
                evaluation = replace(evaluation, drift=found)
        if not is_sound:
            tell(f"the loss of {adapter.name} is not finite: its weights are spoiled")
        picked_from = self._rivals * _validations_won(adapter, exam)
        evaluation = replace(
            evaluation,
            step=adapter.step,
            losses=evaluation.losses
            and structs.replace(evaluation.losses, picked_from=picked_from),
            task=evaluation.task and structs.replace(evaluation.task, picked_from=picked_from),
        )
        is_as_trained = not model.other_than_trained
        return Result(
            adapter.name,
            str(adapter.path),
            exam,
            evaluation,
            adapter,
            is_as_trained,
            base.result.name,
        )


def _method_for(recipes: list[Recipe], options: EvalOptions) -> Method:
    """By the flags, and what all the runs agree on. No stored setting makes us run a file."""
    shared = {
        name: value
        for name, value in recipes[0].values.items()
        if all(each.values.get(name) == value for each in recipes)
    }
    recipe, scorer = Recipe.of(shared), options.scorer
    if options.generates is False:
        return Method.of(recipe, None)
    if scorer is None and recipe.own_scorer:
        raise UsageError(
            "the training was judged by a scorer of its own, and a file is run only if you name "
            f"it. Give --scorer {shlex.quote(recipe.own_scorer)}, or --scorer auto for ours"
        )
    scorer = scorer or recipe.scorer or (REWARD_SCORER if recipe.goal == "reward" else AUTOMATIC)
    return Method.of(recipe, scorer, options.max_tokens)


def _validations_won(weights: Weights, exam: Exam) -> int:
    """How many others they were chosen from, by these very rows."""
    run = weights.run
    if run is None or weights.kind != "best" or not is_validation_of(exam, run):
        return 1
    return max(int((run.journals.history().loss("validation").steps > 0).sum()), 1)


def _check_questions(exam: Exam, options: EvalOptions) -> None:
    if not exam.questions and (options.generates or options.scorer):
        if exam.goal == "pairs":
            raise UsageError(
                "to score answers against the chosen ones, name a --scorer, such as chrf"
            )
        raise UsageError(
            f"scoring the task needs prompts and answers, and {exam.source.name} has none. In text "
            "rows, --answer-after TEXT says where the answer begins"
        )
    longest = max((len(each.answer_tokens) for each in exam.questions), default=0)
    if longest > exam.max_tokens:
        tell(f"expected answers have up to {longest:,} tokens, and {exam.max_tokens:,} are allowed")


def _check_same_rows(exam: Exam, first: Exam) -> None:
    """A lower length limit may leave some rows with nothing to score."""
    ids = [{example.id for example in each.examples} for each in (exam, first)]
    if not (ids[0] <= ids[1] or ids[1] <= ids[0]):
        raise UsageError(
            f"these adapters have different held-out data, {first.source.name} and "
            f"{exam.source.name}. Choose one with --data"
        )
