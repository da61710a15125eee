"""The order of an evaluation: each base model, and then its adapters, one in memory at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ...analysis.verdict import Evaluation
from ...core.formatting import encodable
from ...core.messages import UsageError, notify
from ...core.recipe import Recipe
from ...core.settings import Role
from ...store.examples import Answer, Drift, ExampleLoss, Losses, Question, Task
from ...store.weights import Weights
from ...system.secrets import Masker
from . import drift
from .candidate import Candidate, candidate
from .exam import Exam, prepare_exam
from .scorers import Scorer


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of `mlx_report eval`. With no `scorer`, nothing is generated."""

    model: str | None = None
    data: str | None = None
    split: str | None = None
    examples: int = 500
    mask_prompt: bool | None = None
    scorer: Scorer | None = None
    max_tokens: int = 256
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
class Base:
    """All that a base model's adapters are compared with."""

    result: Result
    identity: object
    losses: list[ExampleLoss]
    answers: dict[int, Answer]  # by the number of the row
    references: list[drift.Reference]


def evaluate(adapters: list[Weights], options: Options) -> Iterator[Result]:
    """The base models' results, and then each adapter's as soon as it is complete.

    Raises:
        UsageError: A model or the data cannot be had, or the scorer fails.
    """
    settings = [_settings(adapter, adapters, options) for adapter in adapters]
    bases: dict[str, Base] = {}
    for each in settings:
        if _exam_key(each) not in bases:
            bases[_exam_key(each)] = _score_base(each, options, list(bases.values()))
    yield from {id(base): base.result for base in bases.values()}.values()
    for adapter, each in zip(adapters, settings, strict=True):
        yield _score_adapter(adapter, each, bases[_exam_key(each)], options)


def _settings(adapter: Weights, adapters: list[Weights], options: Options) -> dict[str, Any]:
    """A whole model has no training settings, so it borrows those of the other adapters."""
    given = {"model": options.model, "mask_prompt": options.mask_prompt}
    given = {name: value for name, value in given.items() if value is not None}
    others = [each.recipe.values | given for each in adapters if each.recipe.values]
    if (
        not adapter.recipe.values
        and len({(s.get("model"), s.get("mask_prompt")) for s in others}) > 1
    ):
        raise UsageError(
            f"the adapters beside {adapter.path} differ in base model or masking. Choose its own "
            "with --model and --mask-prompt or --no-mask-prompt, or name fewer"
        )
    recorded = (adapter.recipe.values or next(iter(others), {})) | given
    if not recorded.get("model"):
        raise UsageError(f"{adapter.path} does not name its base model. Give --model")
    return recorded


def _exam_key(settings: dict[str, Any]) -> str:
    return repr([settings.get(name) for name in Recipe.names(Role.EXAMPLES)])


def _exam(model: Candidate, settings: dict[str, Any], options: Options) -> Exam:
    tokenizer = model.model.tokenizer
    return prepare_exam(settings, tokenizer, options.data, options.split, options.examples)


def _score_base(settings: dict[str, Any], options: Options, earlier: list[Base]) -> Base:
    others = len({id(base) for base in earlier})
    name = f"base {others + 1}" if others else "base"
    with candidate(name, settings["model"], None, trusted=options.trust_remote_code) as model:
        exam = _exam(model, settings, options)
        if earlier:
            _check_same_rows(exam, earlier[0].result.exam)
        elif options.scorer:
            _check_questions(exam, options.max_tokens, model)
        losses = model.losses(exam)
        for base in earlier:
            if (base.identity, base.losses) == (model.base.weights, losses):
                return base
        answers = _answers(model, exam, options)
        references = drift.references(model, options.drift_prompts) if options.drift_prompts else []
    evaluation = _evaluation(exam, options, (losses, losses), (answers, answers))
    masking = "prompts masked" if settings.get("mask_prompt") else "prompts included"
    about = f"{settings['model']}, {masking}, up to {exam.max_length:,} tokens"
    result = Result(name, settings["model"], exam, evaluation, base=about)
    return Base(result, model.base.weights, losses, answers, references)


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
    longest = max(len(model.model.tokenizer.encode(each.expected)) for each in exam.questions)
    if longest >= max_tokens:
        notify(f"expected answers have up to {longest:,} tokens, and --max-tokens is {max_tokens}")


def _score_adapter(
    adapter: Weights, settings: dict[str, Any], base: Base, options: Options
) -> Result:
    is_whole = adapter.is_whole_model
    source = (str(adapter.file), None) if is_whole else (settings["model"], adapter)
    with candidate(adapter.name, *source, trusted=options.trust_remote_code) as model:
        exam = _exam(model, settings, options) if is_whole else base.result.exam
        losses = model.losses(exam)
        is_sound = all(math.isfinite(each.nll) for each in losses)
        answers = _answers(model, exam, options) if is_sound else {}
        evaluation = _evaluation(exam, options, (base.losses, losses), (base.answers, answers))
        has_its_tokens = [each.form for each in losses] == [each.form for each in base.losses]
        if base.references and is_sound and has_its_tokens:
            moved = Drift(options.drift_source, drift.moved(model, base.references))
            evaluation = replace(evaluation, drift=moved)
    if not is_sound:
        notify(f"the loss of {adapter.name} is not finite: its weights are spoiled")
    evaluation = replace(evaluation, step=adapter.step)
    return Result(
        adapter.name,
        str(adapter.path),
        exam,
        evaluation,
        adapter,
        not model.other_than_trained,
        base.result.name,
    )


def _answers(model: Candidate, exam: Exam, options: Options) -> dict[int, Answer]:
    if options.scorer is None:
        return {}
    tokenizer, source, answers = model.model.tokenizer, exam.source, {}
    prompts = [each.prompt_tokens(tokenizer) for each in exam.questions]
    for each, tokens in zip(
        exam.questions, model.answers(prompts, options.max_tokens), strict=True
    ):
        text = tokenizer.decode(tokens)
        score = options.scorer.score(
            f"{source.name}, {source.unit} {each.line}",
            answer=text,
            expected=each.expected,
            prompt=each.prompt,
            row=source.rows[source.index(each.line)],
        )
        answers[each.line] = Answer(text, len(tokens) < options.max_tokens, score)
    return answers


def _evaluation(
    exam: Exam,
    options: Options,
    losses: tuple[list[ExampleLoss], list[ExampleLoss]],
    answers: tuple[dict[int, Answer], dict[int, Answer]],
) -> Evaluation:
    """Each pair has the base model's results first. Texts are made fit to be stored."""
    masker = Masker()

    def storable(text: str) -> str:
        return masker.text(encodable(text))

    def stored(answer: Answer) -> Answer:
        return Answer(storable(answer.text), answer.stopped, answer.score)

    file, task = storable(exam.source.name), None
    questions = [
        Question(
            each.id,
            each.line,
            storable(each.prompt),
            storable(each.expected),
            stored(answers[0][each.line]),
            stored(answers[1][each.line]),
            leaked=each.line in exam.leaked,
        )
        for each in exam.questions
        if all(each.line in side for side in answers)
    ]
    if (scorer := options.scorer) and questions:
        task = Task(
            file, exam.source.unit, scorer.name, scorer.version, options.max_tokens, questions
        )
    return Evaluation(None, Losses(file, losses[1], losses[0]), task)
