"""From a command's flags to a function's keywords, and from its result to the screen."""

from argparse import Namespace
from typing import Any

from mlx_report.api.shown import Shown
from mlx_report.views.as_json import dumps


def keywords(args: Namespace, *others: str) -> dict[str, Any]:
    """The flags that were given, but for `--json` and the `others`."""
    skipped = {"command", "json", *others}
    return {k: value for k, value in vars(args).items() if k not in skipped and value is not None}


def print_result(result: Shown, as_json: bool) -> None:
    if as_json:
        print(dumps(result.as_json()))
    else:
        result.show()
