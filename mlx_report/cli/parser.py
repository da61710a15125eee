"""The commands and their flags. This module has few imports, so that `--help` is fast."""

import argparse
from typing import NamedTuple, NoReturn, TypeAlias

from mlx_report import __version__
from mlx_report.api.eval_flags import EVAL_FLAGS
from mlx_report.utils.messages import UsageError
from mlx_report.utils.training_callback import STATUSES

Commands: TypeAlias = "argparse._SubParsersAction[_OneLineErrorParser]"


class Launcher(NamedTuple):
    """A command that trains. It uses its trainer's argument parser."""

    module: str  # The module that defines its `TRAINER`.
    summary: str


LAUNCHERS = {
    "lora": Launcher(
        "mlx_report.training.lora.fine_tune",
        "fine-tune a language model with mlx-lm (same as mlx_report.lora)",
    ),
    "vlm": Launcher(
        "mlx_report.integrations.mlx_vlm.trainer",
        "fine-tune a vision-language model with mlx-vlm",
    ),
    "lm-lora": Launcher(
        "mlx_report.integrations.mlx_lm_lora.trainer",
        "fine-tune with mlx-lm-lora, for DPO, ORPO, GRPO and its other training modes",
    ),
}
_RUN_HELP = (
    "run folder, run id, or a folder that contains runs, of which the newest is used "
    "(default: current folder)"
)
_WEIGHTS_HELP = "run folders, adapter folders, folders that contain them, or model folders"
_RUNS_HELP = "run folders, run ids, or folders that contain runs (default: current folder)"


class _OneLineErrorParser(argparse.ArgumentParser):
    """A parser that raises a one-line UsageError instead of printing its usage."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def build_parser() -> argparse.ArgumentParser:
    """Build the parser for `mlx_report` and its commands."""
    parser = _OneLineErrorParser(
        prog="mlx_report",
        description=(
            "Check data, then train, log, evaluate and export fine-tuned models with MLX.\n"
            "Run `mlx_report COMMAND --help` for the options of a command."
        ),
        epilog=(
            "example:\n"
            "  mlx_report check --model MODEL --data rows.csv --mask-prompt --write data\n"
            "  mlx_report lora --model MODEL --train --data data --mask-prompt\n"
            "  mlx_report show"
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"mlx-report {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    commands.add_parser("check", help="find problems in training data, or convert it for mlx-lm")
    for name, launcher in LAUNCHERS.items():
        commands.add_parser(name, help=launcher.summary)
    commands.add_parser("sweep", help="search for hyperparameters, such as the learning rate")

    _add_resume(commands)
    _add_evaluation_commands(commands)
    _add_reading_commands(commands)
    _add_housekeeping_commands(commands)
    return parser


def _add_resume(commands: Commands) -> None:
    parser = _add_command(
        commands,
        "resume",
        "resume a run from its last checkpoint, with its saved settings",
        "adapters/runs/ID --iters 2000",
    )
    parser.add_argument("path", metavar="RUN", help="run folder or adapter folder")
    parser.add_argument(
        "flags", nargs=argparse.REMAINDER, help="training flags to override, such as --iters 2000"
    ).required = False


def _add_evaluation_commands(commands: Commands) -> None:
    parser = _add_command(
        commands, "compare", "rank runs and show how they differ", "adapters-a adapters-b"
    )
    _add_paths(parser)
    _add_monitor_flags(parser)
    _add_json_flag(parser)
    parser.add_argument("--metric", help="metric to chart (default: the monitored metric)")

    parser = _add_command(
        commands,
        "eval",
        "evaluate fine-tuned weights, and compare them with baselines",
        "adapters",
    )
    parser.add_argument("paths", nargs="+", metavar="PATH", help=_WEIGHTS_HELP)
    _add_eval_flags(parser, "eval")
    parser.add_argument(
        "--drift",
        nargs="?",
        const=True,
        metavar="FILE",
        help=(
            "also measure the KL divergence from the base model on prompts outside the task. "
            "FILE has one prompt per line (default: built-in everyday prompts)"
        ),
    )
    parser.add_argument(
        "--numbered",
        action="store_true",
        help="also evaluate intermediate checkpoints, such as 0000100_adapters.safetensors",
    )
    parser.add_argument(
        "--endpoint",
        metavar="URL",
        help=(
            "also query this OpenAI-compatible server, to check that it serves the fine-tuned model"
        ),
    )
    parser.add_argument(
        "--served-model", metavar="NAME", help="model name to request from the --endpoint server"
    )
    parser.add_argument(
        "--report-to",
        metavar="NAMES",
        help="comma-separated trackers to send the results to (default: the run's own trackers)",
    )

    parser = _add_command(
        commands,
        "ship",
        "export a model to a folder, and verify the exported files",
        "adapters -o my-model --fuse",
    )
    parser.add_argument(
        "path",
        metavar="PATH",
        help="run, adapter folder, or sweep folder (its best run is exported)",
    )
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="DIR",
        help="output folder: a new one, or a previous export to replace",
    )
    parser.add_argument(
        "--fuse",
        action="store_true",
        help="merge the adapter into the base model (default: export only the adapter)",
    )
    parser.add_argument(
        "--bits",
        type=int,
        metavar="N",
        help="fuse, and quantize the adapted layers to N bits: 2 to 6, 8, or 16 for unquantized",
    )
    parser.add_argument(
        "--dequantize",
        action="store_true",
        help="export a whole model for Transformers: fused, unquantized, in its original layout",
    )
    parser.add_argument(
        "--peft",
        action="store_true",
        help="export the adapter in PEFT's format, for Transformers, vLLM and llama.cpp",
    )
    parser.add_argument(
        "--gguf",
        nargs="?",
        const=True,
        metavar="TYPE",
        help=(
            "export a GGUF file for llama.cpp and Ollama (default type: the smallest that passes "
            "verification, starting from Q4_K_M)"
        ),
    )
    parser.add_argument(
        "--llama-cpp",
        metavar="DIR",
        help="llama.cpp checkout or installation (default: found on PATH)",
    )
    parser.add_argument(
        "--keep",
        type=float,
        metavar="FRACTION",
        help=(
            "fraction of the adapter's lead over its best baseline that the export must keep "
            "(default: 0.9)"
        ),
    )
    _add_eval_flags(parser, "ship")


def _add_reading_commands(commands: Commands) -> None:
    parser = _add_command(commands, "runs", "list runs", "--status finished --sort best")
    _add_paths(parser)
    _add_monitor_flags(parser)
    _add_json_flag(parser)
    parser.add_argument(
        "--sort",
        metavar="KEY",
        default="age",
        help="sort by age, best, steps, speed, memory, name, status, or any metric (default: age)",
    )
    parser.add_argument("--reverse", action="store_true", help="reverse the sort order")
    parser.add_argument(
        "--status",
        choices=STATUSES,
        action="append",
        help="list only runs with this status; repeatable",
    )
    parser.add_argument(
        "--name", help="list only runs whose name contains this text or matches this pattern"
    )
    parser.add_argument("--project", help="list only runs in this project")
    parser.add_argument("--tag", action="append", help="list only runs with this tag; repeatable")
    parser.add_argument(
        "--setting",
        action="append",
        metavar="KEY[=VALUE]",
        help=(
            "add a column for a setting, such as learning_rate. With =VALUE, list only the runs "
            "that have that value; repeatable"
        ),
    )

    parser = _add_command(
        commands, "show", "show a summary of a run", "adapters --metric grad_norm"
    )
    _add_path(parser)
    _add_monitor_flags(parser)
    _add_json_flag(parser)
    parser.add_argument(
        "--metric", action="append", help="metric to chart; repeatable (default: the losses)"
    )

    parser = _add_command(commands, "watch", "follow a run live until it ends", "adapters")
    _add_path(parser)
    parser.add_argument(
        "--interval",
        type=float,
        default=1.0,
        metavar="SECONDS",
        help="seconds between updates (default: 1)",
    )

    parser = _add_command(
        commands, "html", "write a self-contained HTML report", "adapters -o report.html"
    )
    _add_paths(parser)
    _add_monitor_flags(parser)
    parser.add_argument(
        "-o",
        "--output",
        default="report.html",
        metavar="FILE",
        help="file to write (default: report.html)",
    )
    parser.add_argument(
        "--share",
        action="store_true",
        help="omit paths, the host name, prompts and data rows, so that the report can be shared",
    )

    parser = _add_command(
        commands,
        "export",
        "export a run's metrics as CSV or JSON Lines, one row per step",
        "adapters --format csv",
    )
    _add_path(parser)
    parser.add_argument(
        "--format",
        choices=("csv", "jsonl"),
        help="output format (default: from FILE's extension, otherwise csv)",
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="file to write (default: standard output)"
    )
    parser.add_argument(
        "--all", action="store_true", help="export every run under PATH (default: only the newest)"
    )
    parser.add_argument(
        "--runs",
        action="store_true",
        help="write one row per run, with its settings, instead of one per step",
    )
    parser.add_argument(
        "--rank", type=int, help="rank to export from a distributed run (default: 0)"
    )
    parser.add_argument(
        "--system",
        action="store_true",
        help="export system metrics, by time in seconds, instead of training metrics",
    )


def _add_housekeeping_commands(commands: Commands) -> None:
    parser = _add_command(
        commands, "label", "set a run's name, tags and note", "3f9a --tag keep --note 'for v2'"
    )
    parser.add_argument("path", metavar="RUN", help="run folder or run id")
    parser.add_argument("--name", help="new name; '' restores the original name")
    parser.add_argument("--tag", action="append", help="tag to add; repeatable")
    parser.add_argument("--untag", action="append", metavar="TAG", help="tag to remove; repeatable")
    parser.add_argument("--note", help="note to attach; '' removes the note")

    parser = _add_command(
        commands,
        "clean",
        "list the files that runs no longer need, and delete them with --yes",
        "adapters --numbered --yes",
    )
    _add_json_flag(parser)
    parser.add_argument("paths", nargs="*", metavar="PATH", help=_RUNS_HELP)
    parser.add_argument(
        "--numbered",
        action="store_true",
        help="also delete intermediate checkpoints, such as 0000100_adapters.safetensors",
    )
    parser.add_argument(
        "--run", action="append", help="delete this entire run, even its best weights; repeatable"
    )
    parser.add_argument(
        "--yes", action="store_true", help="delete the files (default: only list them)"
    )

    parser = _add_command(
        commands,
        "sync",
        "send stored runs to trackers, such as W&B or TensorBoard",
        "adapters --report-to wandb",
    )
    parser.add_argument(
        "path",
        nargs="?",
        metavar="PATH",
        help=(
            "run folder, the end of a run id, or a folder of runs (default: the latest run under "
            "the current folder)"
        ),
    )
    parser.add_argument(
        "--report-to",
        required=True,
        metavar="NAMES",
        help="comma-separated trackers, such as wandb,tensorboard",
    )
    parser.add_argument(
        "--again", action="store_true", help="resend runs that the trackers already have"
    )

    parser = _add_command(
        commands,
        "import",
        "import runs from the logs of other programs",
        "nohup.out --log-dir imported",
    )
    parser.add_argument(
        "log",
        metavar="LOG",
        help=(
            "console log (- for standard input), notebook, TensorBoard events or trainer_state.json"
        ),
    )
    parser.add_argument(
        "--log-dir",
        default=".",
        metavar="DIR",
        help="store the runs in DIR/runs (default: current folder)",
    )
    parser.add_argument("--name", help="run name (default: the name of the log)")


def _add_command(
    commands: Commands, name: str, summary: str, example: str
) -> argparse.ArgumentParser:
    return commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=f"example:\n  mlx_report {name} {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def _add_path(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", nargs="?", default=".", metavar="PATH", help=_RUN_HELP)


def _add_paths(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", default=["."], metavar="PATH", help=_RUNS_HELP)


def _add_monitor_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--monitor",
        metavar="KEY",
        help="metric that selects the best step (default: each run's own monitored metric)",
    )
    parser.add_argument(
        "--mode",
        choices=("min", "max"),
        help=(
            "whether a lower or a higher value is better (default: inferred from the metric's name)"
        ),
    )


def _add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _add_eval_flags(parser: argparse.ArgumentParser, command: str) -> None:
    """Add the flags that `eval` and `ship` share."""
    for name, flag in EVAL_FLAGS.items():
        if command == "eval" or not flag.is_eval_only:
            parser.add_argument(f"--{name.replace('_', '-')}", **flag.argparse_options)
    _add_json_flag(parser)
