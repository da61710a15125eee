"""The flags that `eval` and `ship` share, each declared once.

The command line's parser, the keywords of `evaluate()` and `ship()`, and the commands that are
suggested to the user all come from `EvalKeywords`. The parser imports this, so keep it light.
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
        Flag("the base model (default: the one recorded)", overrides_training=True),
    ]
    data: Annotated[
        str | PathLike[str], Flag("a folder or a file (default: the one recorded)", metavar="DIR")
    ]
    split: Annotated[
        Literal["valid", "test"], Flag("default: test, if there is one", choices=("valid", "test"))
    ]
    examples: Annotated[
        int, Flag("rows to score (500; -1 is all)", is_repeated=False, type=int, metavar="N")
    ]
    generate: Annotated[
        bool,
        Flag(
            "answer each prompt, and score that (default: where rows have prompts)",
            is_repeated=False,
            action=BooleanOptionalAction,
        ),
    ]
    scorer: Annotated[
        str | Callable[..., float],
        Flag(
            "label, number, json, tools, sql, text, chrf, exact, reward, or FILE.py:FUNCTION "
            "(default: by the answers)",
            metavar="NAME",
        ),
    ]
    group_by: Annotated[
        str,
        Flag(
            "also report the score for each value of this column (default: for each label)",
            is_eval_only=True,
            metavar="COLUMN",
        ),
    ]
    max_tokens: Annotated[
        int, Flag("in an answer (default: by the expected ones)", type=int, metavar="N")
    ]
    shots: Annotated[
        int,
        Flag(
            "training rows in the prompted base's prompt (8, or one for each label)",
            overrides_training=True,
            type=int,
            metavar="N",
        ),
    ]
    instruction: Annotated[
        str, Flag("what to tell the prompted base", overrides_training=True, metavar="TEXT")
    ]
    chat_template_config: Annotated[
        str | dict[str, Any],
        Flag(
            "options for the chat template (default: prompts as in training)",
            overrides_training=True,
            metavar="JSON",
        ),
    ]
    answer_after: Annotated[
        str,
        Flag(
            "what the answer follows in text rows (default: as trained, or found in the rows)",
            overrides_training=True,
            metavar="TEXT",
        ),
    ]
    mask_prompt: Annotated[
        bool,
        Flag(
            "score the answers alone (default: as trained)",
            overrides_training=True,
            is_eval_only=True,
            action=BooleanOptionalAction,
        ),
    ]
    trust_remote_code: Annotated[bool, Flag("as in mlx-lm", action="store_true")]


EVAL_FLAGS: dict[str, Flag] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(EvalKeywords, include_extras=True).items()
}
