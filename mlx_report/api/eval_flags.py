"""The flags that `eval` and `ship` share, each declared once.

The command line's parser, the keywords of `evaluate()` and `ship()`, and the commands that are
suggested to the user all come from `EvalKeywords`. The parser imports this, so it must load fast.
"""

from argparse import BooleanOptionalAction
from collections.abc import Callable
from os import PathLike
from typing import Annotated, Any, Literal, TypedDict, get_type_hints


class Flag:
    """How a keyword appears on the command line.

    Args:
        help_text: Its line in `--help`.
        overrides_training: It replaces the recorded training setting of the same name.
        is_repeated: It is included in the follow-up commands that are suggested to the user.
        is_eval_only: `mlx_report ship` has no such flag.
        argparse_options: Further keywords for `add_argument`.
    """

    def __init__(
        self,
        help_text: str,
        *,
        overrides_training: bool = False,
        is_repeated: bool = True,
        is_eval_only: bool = False,
        **argparse_options: Any,
    ) -> None:
        self.overrides_training = overrides_training
        self.is_repeated = is_repeated and not is_eval_only
        self.is_eval_only = is_eval_only
        self.argparse_options = {"help": help_text, **argparse_options}


class EvalKeywords(TypedDict, total=False):
    """The keywords of `evaluate()` and `ship()`. Each is the flag of the same name."""

    model: Annotated[
        str | PathLike[str],
        Flag("base model (default: the one used in training)", overrides_training=True),
    ]
    data: Annotated[
        str | PathLike[str],
        Flag(
            "data folder or JSONL file to evaluate on (default: the data used in training)",
            metavar="PATH",
        ),
    ]
    split: Annotated[
        Literal["train", "valid", "test"],
        Flag(
            "split to evaluate on (default: test, or valid if there is no test set). "
            "`eval --split train` lists the training rows that may be mislabelled",
            choices=("train", "valid", "test"),
        ),
    ]
    examples: Annotated[
        int,
        Flag(
            "number of rows to evaluate, or -1 for all (default: 500, or all with --split train)",
            is_repeated=False,
            type=int,
            metavar="N",
        ),
    ]
    general: Annotated[
        bool,
        Flag(
            "ask 200 general questions, to measure catastrophic forgetting (default: on)",
            action=BooleanOptionalAction,
        ),
    ]
    regression: Annotated[
        str | PathLike[str],
        Flag(
            "JSONL file of examples on which the fine-tuned model must be no worse than the base "
            "model",
            metavar="FILE",
        ),
    ]
    generate: Annotated[
        bool,
        Flag(
            "generate an answer for each prompt and score it (default: on if the rows have "
            "prompts)",
            is_repeated=False,
            action=BooleanOptionalAction,
        ),
    ]
    scorer: Annotated[
        str | Callable[..., float],
        Flag(
            "how to score answers: label, number, json, tools, sql, text, chrf, exact, reward, or "
            "FILE.py:FUNCTION (default: detected from the expected answers)",
            metavar="NAME",
        ),
    ]
    group_by: Annotated[
        str,
        Flag(
            "also report the score for each value of this column (default: group by label)",
            is_eval_only=True,
            metavar="COLUMN",
        ),
    ]
    max_tokens: Annotated[
        int,
        Flag(
            "maximum tokens to generate per answer (default: based on the expected answers)",
            type=int,
            metavar="N",
        ),
    ]
    shots: Annotated[
        int,
        Flag(
            "number of examples in the few-shot baseline's prompt (default: 8, or one per label)",
            overrides_training=True,
            type=int,
            metavar="N",
        ),
    ]
    instruction: Annotated[
        str,
        Flag(
            "instruction to add to the few-shot baseline's prompt",
            overrides_training=True,
            metavar="TEXT",
        ),
    ]
    chat_template_config: Annotated[
        str | dict[str, Any],
        Flag(
            "chat template options for generation (default: format prompts as in training)",
            overrides_training=True,
            metavar="JSON",
        ),
    ]
    answer_after: Annotated[
        str,
        Flag(
            "separator before the answer in rows that have only a 'text' field (default: as in "
            "training, or detected)",
            overrides_training=True,
            metavar="TEXT",
        ),
    ]
    mask_prompt: Annotated[
        bool,
        Flag(
            "compute the loss on answer tokens only (default: as in training)",
            overrides_training=True,
            is_eval_only=True,
            action=BooleanOptionalAction,
        ),
    ]
    trust_remote_code: Annotated[
        bool,
        Flag(
            "allow custom code from the model's repository to run, as in mlx-lm",
            action="store_true",
        ),
    ]


EVAL_FLAGS: dict[str, Flag] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(EvalKeywords, include_extras=True).items()
}
