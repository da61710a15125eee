"""`eval --endpoint`: whether the fine-tune has arrived at a server."""

from typing import Any

from mlx_report.analysis.exports import DEFAULT_KEEP
from mlx_report.evaluation.endpoint import EndpointResult
from mlx_report.evaluation.evaluator import ModelResult
from mlx_report.utils.formatting import format_number, format_percent
from mlx_report.utils.metrics import SCORE
from mlx_report.views import verdicts
from mlx_report.views.evaluation import answers_as_json, print_wrong_answers
from mlx_report.views.terminal import console, print_statement, table
from mlx_report.views.wording import Statement


def show_served(served: EndpointResult, adapter: ModelResult) -> None:
    out, own, task = console(), adapter.evaluation, served.evaluation.task
    assert task is not None
    print_statement(out, _statement(served, len(task.questions)))
    rows = [
        [name, format_number(each.metric_means().get(SCORE)), ""]
        for name, each in {"served": served.evaluation, adapter.name: own}.items()
    ]
    rows += verdicts.control_rows(own, own.task_verdict, [SCORE]) if own.task_verdict else []
    out.print()
    out.print(table(["", f"score by {task.scorer}", f"{adapter.name} is"], rows, range(1, 2)))
    if not served.has_arrived:
        print_wrong_answers(out, task)


def _statement(served: EndpointResult, questions: int) -> Statement:
    details = [f"{served.same:,} of its {questions:,} answers are the adapter's."]
    if served.other_template:
        sizes = served.other_template
        details.append(
            f"The server's template differs: it counts {sizes.served:,} tokens in a prompt that "
            f"has {sizes.trained:,} as in training. Give it the model's own chat template; for "
            "Ollama, `mlx_report ship --gguf` writes a Modelfile."
        )
    if served.stops < DEFAULT_KEEP:
        words = f"{served.name} does not stop where the adapter does."
        details.append("Give the server the model's own stop tokens and chat template.")
        return Statement("Not arrived:", words, "bad", tuple(details))
    if served.has_arrived is None:
        words = "the adapter answers these questions as its base does."
        return Statement("Cannot tell:", words, details=tuple(details))
    if served.kept is not None:
        words = f"{served.name} keeps {format_percent(max(served.kept.share, 0))} of the adapter's gain."
    else:
        nearer = (
            "the adapter than like its base" if served.is_nearer else "the base, or like neither"
        )
        words = f"{served.name} answers more like {nearer}."
    if served.has_arrived:
        return Statement("Arrived:", words, "good", tuple(details))
    return Statement("Not arrived:", words, "bad", tuple(details))


def as_json(served: EndpointResult) -> dict[str, Any]:
    return {
        "url": served.name,
        "arrived": served.has_arrived,
        "score": served.evaluation.metric_means().get(SCORE),
        "gain_kept": served.kept and served.kept.share,
        "same_answers": served.same,
        "other_template": served.other_template and served.other_template._asdict(),
        "answers": answers_as_json(served.evaluation.task),
    }
