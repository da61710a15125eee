"""The output of `eval --endpoint`: whether a server's model behaves like the fine-tuned one."""

from typing import Any

from mlx_report.analysis.exports import DEFAULT_KEEP
from mlx_report.evaluation.endpoint import EndpointResult
from mlx_report.evaluation.evaluator import ModelResult
from mlx_report.utils.formatting import format_percent
from mlx_report.utils.metrics import SCORE
from mlx_report.views.answer_tables import print_wrong_answers
from mlx_report.views.evaluation import answers_to_json
from mlx_report.views.terminal import make_console, make_table, print_statement
from mlx_report.views.verdicts import build_baseline_table
from mlx_report.views.wording import Statement


def show_served(served: EndpointResult, adapter: ModelResult) -> None:
    """Print how a served model compares with the adapter, and its worst answers if it differs."""
    console = make_console()
    task = served.evaluation.task
    assert task is not None
    print_statement(console, _describe_endpoint(served, len(task.questions)))
    verdict = adapter.evaluation.task_verdict
    if verdict:
        served_score = served.evaluation.metric_means().get(SCORE)
        table = build_baseline_table(verdict, adapter.evaluation.task, [("Served", served_score)])
        console.print()
        console.print(make_table(*table, numeric=range(1, 3)))
    if not served.serves_fine_tune:
        print_wrong_answers(console, task)


def _describe_endpoint(served: EndpointResult, sample_count: int) -> Statement:
    """State whether the served model matches the adapter, and the likely cause if it does not."""
    details = [f"{served.same:,} of its {sample_count:,} answers match the adapter's."]
    if served.other_template:
        sizes = served.other_template
        details.append(
            "The server's chat template differs from training: the same prompt has "
            f"{sizes.served:,} tokens on the server and {sizes.trained:,} in training. Configure "
            "the server with the model's own chat template; for Ollama, `mlx_report ship --gguf` "
            "writes a Modelfile."
        )
    if served.stops < DEFAULT_KEEP:
        text = f"{served.name} does not stop generating where the adapter does."
        details.append("Configure the server with the model's own stop tokens and chat template.")
        return Statement(
            "Not serving the fine-tuned model:", text, tone="bad", details=tuple(details)
        )
    if served.serves_fine_tune is None:
        text = "the adapter and its base model give the same answers to these prompts."
        return Statement("Cannot tell:", text, details=tuple(details))
    if served.kept is not None:
        share = format_percent(max(served.kept.share, 0))
        text = f"{served.name} keeps {share} of the adapter's gain."
    elif served.is_nearer:
        text = f"{served.name} answers more like the adapter than like the base model."
    else:
        text = f"{served.name} answers more like the base model, or like neither."
    if served.serves_fine_tune:
        return Statement("Serving the fine-tuned model:", text, tone="good", details=tuple(details))
    return Statement("Not serving the fine-tuned model:", text, tone="bad", details=tuple(details))


def as_json(served: EndpointResult) -> dict[str, Any]:
    """Return the `served` key of `eval --endpoint --json`."""
    return {
        "url": served.name,
        "arrived": served.serves_fine_tune,
        "score": served.evaluation.metric_means().get(SCORE),
        "gain_kept": served.kept.share if served.kept else None,
        "same_answers": served.same,
        "other_template": served.other_template._asdict() if served.other_template else None,
        "answers": answers_to_json(served.evaluation.task),
    }
