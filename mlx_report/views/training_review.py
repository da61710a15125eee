"""The output of `eval --split train`: the answers that are reproduced, and the suspect rows."""

from typing import Any

from mlx_report.evaluation.training_review import TrainingReview
from mlx_report.utils.formatting import format_count, format_percent
from mlx_report.views.answer_tables import print_title, shorten_cell
from mlx_report.views.terminal import escape_text, make_console, make_table

_MAX_SUSPECTS = 20


def show_reviews(reviews: list[TrainingReview]) -> None:
    """Print how each model does on its training rows, and the rows that it disagrees with most."""
    console = make_console()
    for review in reviews:
        share = format_percent(review.reproduced / review.examples)
        headline = (
            f"{review.name}: reproduces {review.reproduced:,} of {review.examples:,} answers "
            f"({share}) in {review.file}"
        )
        console.print(escape_text(headline, "bold"), soft_wrap=True)
        console.print("These are training rows, so this says nothing about new prompts.")
        if not review.suspects:
            console.print("No row stands out as mislabelled.")
            continue
        rows = [
            [suspect.line, *map(shorten_cell, (suspect.prompt, suspect.expected, suspect.answer))]
            for suspect in review.suspects[:_MAX_SUSPECTS]
        ]
        title = f"{format_count(len(review.suspects), 'row')} to review, the most doubtful first"
        print_title(
            console,
            f"{title}:" if len(rows) == len(review.suspects) else f"{title} (--json has all):",
        )
        headers = [review.unit, "prompt", "label", "model's answer"]
        console.print(make_table(headers, rows, numeric=range(1)))
        console.print()
        console.print(
            "Some are only hard or ambiguous. Correct those that are wrong, and train again."
        )


def as_json(reviews: list[TrainingReview]) -> dict[str, Any]:
    """Return the output of `eval --split train --json`. The top level has the first model's."""
    results = [
        {
            "name": review.name,
            "path": review.path,
            "data": review.file,
            "examples": review.examples,
            "reproduced": review.reproduced,
            "checkpoints": review.checkpoints,
            "suspects": [suspect._asdict() for suspect in review.suspects],
        }
        for review in reviews
    ]
    return results[0] | {"results": results}
