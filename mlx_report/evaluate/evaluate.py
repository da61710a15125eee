"""The order of an evaluation: each base model, and then its adapters, one in memory at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from ..core.digest import digest
from ..core.formatting import encodable
from ..core.messages import UsageError, tell
from ..core.recipe import Recipe
from ..core.settings import Role
from ..data.splits import trained_rows
from ..judge.verdict import Evaluation
from ..store.results import Basis, Drift, Losses, Question, Results, Task
from ..store.weights import Weights
from ..system.secrets import Masker
from . import drift
from .candidate import Candidate, candidate
from .exam import Choice, Exam, prepare_exam
from .measure import Asking, Measured


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    """The flags of `mlx_report eval`. With no `asking`, nothing is generated."""

    model: str | None = None
    rows: Choice = field(default_factory=Choice)
    mask_prompt: bool | None = None
    answer_after: str | None = None
    asking: Asking | None = None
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
class _Control:
    """All that a base model's adapters are compared with."""

    result: Result
    basis: Basis
    measured: Measured
    references: list[drift.Reference]


def evaluate(adapters: list[Weights], options: EvalOptions) -> Iterator[Result]:
    """The base models' results, and then each adapter's as soon as it is complete.

    Raises:
        UsageError: A model or the data cannot be had, or the scorer fails.
    """
    recipes = [_recipe(adapter, adapters, options) for adapter in adapters]
    examiner = _Examiner(adapters, options)
    controls = [examiner.control_for(recipe) for recipe in recipes]
    yield from (control.result for control in examiner.controls)
    yield from map(examiner.score, adapters, recipes, controls)


def _recipe(adapter: Weights, adapters: list[Weights], options: EvalOptions) -> Recipe:
    """What a whole model does not record, it borrows from the other adapters."""
    flags = {"model": options.model, "mask_prompt": options.mask_prompt}
    flags["answer_after"] = options.answer_after
    own = adapter.recipe.values | {
        name: value for name, value in flags.items() if value is not None
    }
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


class _Examiner:
    """Scores all on the same rows: those that none of the adapters was trained on."""

    def __init__(self, adapters: list[Weights], options: EvalOptions) -> None:
        self._options, self._trusted = options, options.trust_remote_code
        self._trained = trained_rows(adapters, options.rows.data).tables
        self._by_settings: dict[str, _Control] = {}
        self.controls: list[_Control] = []

    def control_for(self, recipe: Recipe) -> _Control:
        key = digest(recipe.given(Role.EXAMPLES))
        if key not in self._by_settings:
            self._by_settings[key] = self._score_base(recipe)
        return self._by_settings[key]

    def _exam(self, model: Candidate, recipe: Recipe) -> Exam:
        return prepare_exam(recipe, model.tokenizer, self._options.rows, self._trained)

    def _score_base(self, recipe: Recipe) -> _Control:
        options, name = self._options, f"base {len(self.controls) + 1}" if self.controls else "base"
        with candidate(name, recipe.model, None, trusted=self._trusted) as model:
            exam = self._exam(model, recipe)
            if self.controls:
                _check_same_rows(exam, self.controls[0].result.exam)
            elif options.asking:
                _check_questions(exam, options.asking.max_tokens, model)
            basis, measured = model.basis(exam.rows), exam.put_to(model, options.asking)
            for earlier in self.controls:
                if (earlier.basis.base, earlier.measured.losses) == (basis.base, measured.losses):
                    return earlier
            prompts = options.drift_prompts
            references = drift.references(model, prompts) if prompts else []
        evaluation = evaluation_of(exam, options.asking, measured, measured, basis)
        masking = "prompts masked" if exam.is_masked else "prompts included"
        about = f"{recipe.model}, {masking}, up to {exam.batching.max_length:,} tokens"
        result = Result(name, recipe.model, exam, evaluation, base=about)
        self.controls.append(_Control(result, basis, measured, references))
        return self.controls[-1]

    def score(self, adapter: Weights, recipe: Recipe, control: _Control) -> Result:
        options, is_whole = self._options, adapter.is_whole_model
        source = (str(adapter.file), None) if is_whole else (recipe.model, adapter)
        with candidate(adapter.name, *source, trusted=self._trusted) as model:
            exam = self._exam(model, recipe) if is_whole else control.result.exam
            measured = exam.put_to(model, options.asking)
            evaluation = evaluation_of(
                exam, options.asking, control.measured, measured, model.basis(exam.rows)
            )
            has_its_tokens = evaluation.losses and evaluation.losses.share_their_tokens
            if control.references and measured.is_sound and has_its_tokens:
                moved = drift.by_prompt(model, control.references)
                found = _storable(Drift(options.drift_source, moved, model.basis()))
                evaluation = replace(evaluation, drift=found)
        if not measured.is_sound:
            tell(f"the loss of {adapter.name} is not finite: its weights are spoiled")
        evaluation = replace(evaluation, step=adapter.step)
        is_as_trained, base = not model.other_than_trained, control.result.name
        return Result(
            adapter.name, str(adapter.path), exam, evaluation, adapter, is_as_trained, base
        )


def _check_same_rows(exam: Exam, first: Exam) -> None:
    """A lower length limit may leave some rows with nothing to score."""
    ids = [{example.id for example in each.examples} for each in (exam, first)]
    if not (ids[0] <= ids[1] or ids[1] <= ids[0]):
        raise UsageError(
            f"these adapters have different held-out data, {first.source.name} and "
            f"{exam.source.name}. Choose one with --data"
        )


def _check_questions(exam: Exam, max_tokens: int, model: Candidate) -> None:
    if not exam.questions:
        raise UsageError(f"--generate needs prompts and answers, and {exam.source.name} has none")
    longest = max(len(model.tokenizer.encode(each.expected)) for each in exam.questions)
    if longest >= max_tokens:
        tell(f"expected answers have up to {longest:,} tokens, and --max-tokens is {max_tokens}")


def evaluation_of(
    exam: Exam, asking: Asking | None, base: Measured, tuned: Measured, basis: Basis
) -> Evaluation:
    file = exam.source.name
    losses = _storable(Losses(file, tuned.losses, base.losses, left_out=exam.left_out, basis=basis))
    questions = [
        Question(
            each.id,
            each.line,
            each.prompt,
            each.expected,
            base.answers[each.line],
            tuned.answers[each.line],
        )
        for each in exam.questions
        if each.line in base.answers and each.line in tuned.answers
    ]
    if asking is None or not questions:
        return Evaluation(None, losses)
    how = asking.scorer.name, asking.scorer.version, asking.max_tokens
    task = Task(file, exam.source.unit, *how, questions, exam.left_out, basis)
    return Evaluation(None, losses, _storable(task))


def _storable(results: Results) -> Results:
    """With each of their texts free of secrets, and fit for UTF-8."""
    masker = Masker()

    def masked(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: masked(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [masked(item) for item in value]
        return masker.text(encodable(value)) if isinstance(value, str) else value

    return msgspec.convert(masked(msgspec.to_builtins(results)), type(results))
