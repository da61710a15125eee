"""The commands and their flags. It imports next to nothing, so that `--help` is instant."""

import argparse
from typing import NamedTuple, NoReturn, TypeAlias

from mlx_report import __version__
from mlx_report.api.eval_flags import EVAL_FLAGS
from mlx_report.utils.messages import UsageError
from mlx_report.utils.training_callback import STATUSES

Commands: TypeAlias = "argparse._SubParsersAction[_OneLineErrorParser]"


class Launcher(NamedTuple):
    """A command that trains. Its flags are its trainer's own, so it parses for itself."""

    module: str  # the one with its `TRAINER`
    summary: str


LAUNCHERS = {
    "lora": Launcher(
        "mlx_report.training.lora.fine_tune",
        "mlx_lm.lora, protected and reported; also installed as mlx_report.lora",
    ),
    "vlm": Launcher(
        "mlx_report.integrations.mlx_vlm.trainer", "mlx-vlm's trainer, protected and reported"
    ),
    "lm-lora": Launcher(
        "mlx_report.integrations.mlx_lm_lora.trainer",
        "mlx-lm-lora's trainer, protected and reported",
    ),
}
_RUN_HELP = "a run's folder or id, or a folder above it to take the newest run (default: .)"
_WEIGHTS_HELP = "runs or adapter folders, folders above them, or whole models"
_RUNS_HELP = "runs' folders or ids, or folders above them (default: .)"


class _OneLineErrorParser(argparse.ArgumentParser):
    """A parser that raises a one-line UsageError instead of printing its usage."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def build_parser() -> argparse.ArgumentParser:
    """Build the parser for `mlx_report` and its commands."""
    parser = _OneLineErrorParser(
        prog="mlx_report",
        description="The reporter for fine-tuning with MLX.",
        epilog="example:\n  mlx_report lora --model MODEL --train --data DIR\n  mlx_report show",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"mlx-report {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    commands.add_parser("check", help="name bad data by file and line, before training")
    for name, launcher in LAUNCHERS.items():
        commands.add_parser(name, help=launcher.summary)

    _add_resume(commands)
    _add_evaluation_commands(commands)
    _add_reading_commands(commands)
    _add_housekeeping_commands(commands)
    return parser


def _add_resume(commands: Commands) -> None:
    parser = _add_command(
        commands, "resume", "continue a run with its settings", "adapters/runs/ID --iters 2000"
    )
    parser.add_argument("path", metavar="RUN", help="a run's folder, or an adapter folder")
    parser.add_argument(
        "flags", nargs=argparse.REMAINDER, help="its launcher's flags, to change some"
    ).required = False


def _add_evaluation_commands(commands: Commands) -> None:
    parser = _add_command(commands, "compare", "rank runs and show what differs", "sweep")
    _add_paths(parser)
    _add_monitor_flags(parser)
    _add_json_flag(parser)
    parser.add_argument("--metric", help="chart this, not the objective")

    parser = _add_command(
        commands, "eval", "score weights at their task, against three controls", "sweep --drift"
    )
    parser.add_argument("paths", nargs="+", metavar="PATH", help=_WEIGHTS_HELP)
    _add_eval_flags(parser, "eval")
    parser.add_argument(
        "--drift",
        nargs="?",
        const=True,
        metavar="FILE",
        help="measure what changed elsewhere: on everyday prompts, or on FILE's",
    )
    parser.add_argument("--numbered", action="store_true", help="also the saves along the way")
    parser.add_argument(
        "--endpoint",
        metavar="URL",
        help="also ask this OpenAI-compatible server, and see that it gives the fine-tune",
    )
    parser.add_argument("--served-model", metavar="NAME", help="the model's name on that server")
    parser.add_argument("--report-to", metavar="NAMES", help="default: the run's own trackers")

    parser = _add_command(
        commands, "ship", "write a folder to hand on, and verify it", "sweep -o my-model --fuse"
    )
    parser.add_argument(
        "path", metavar="PATH", help="a run, an adapter folder, or a sweep's folder"
    )
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="DIR",
        help="a new folder, or an earlier shipment to replace",
    )
    parser.add_argument(
        "--fuse", action="store_true", help="a whole model, in place of the adapter"
    )
    parser.add_argument(
        "--bits",
        type=int,
        metavar="N",
        help="fuse, with the adapted layers at 2 to 6 bits, or 8; 16 is unquantized",
    )
    parser.add_argument(
        "--dequantize",
        action="store_true",
        help="fuse, with no layer quantized, as Transformers needs it",
    )
    parser.add_argument(
        "--gguf",
        nargs="?",
        const=True,
        metavar="TYPE",
        help="a file for llama.cpp and Ollama (default type: the smallest from Q4_K_M that passes)",
    )
    parser.add_argument(
        "--llama-cpp",
        metavar="DIR",
        help="a checkout or installation of llama.cpp (default: found on the path)",
    )
    parser.add_argument(
        "--keep",
        type=float,
        metavar="SHARE",
        help="how much of the adapter's gain the files must keep (0.9)",
    )
    _add_eval_flags(parser, "ship")


def _add_reading_commands(commands: Commands) -> None:
    parser = _add_command(commands, "runs", "list runs", "sweep --status finished --sort best")
    _add_paths(parser)
    _add_monitor_flags(parser)
    _add_json_flag(parser)
    parser.add_argument(
        "--sort",
        metavar="KEY",
        default="age",
        help="age (the default), best, steps, speed, memory, name, status, or any metric",
    )
    parser.add_argument("--reverse", action="store_true", help="reverse the order")
    parser.add_argument(
        "--status", choices=STATUSES, action="append", help="keep these; repeatable"
    )
    parser.add_argument("--name", help="keep names that hold this text or match this pattern")
    parser.add_argument("--project", help="keep this project's runs")
    parser.add_argument("--tag", action="append", help="keep runs with this tag; repeatable")
    parser.add_argument(
        "--setting",
        action="append",
        metavar="KEY[=VALUE]",
        help="show a setting and, given a value, keep the runs that have it; repeatable",
    )

    parser = _add_command(commands, "show", "summarise a run", "adapters --metric grad_norm")
    _add_path(parser)
    _add_monitor_flags(parser)
    _add_json_flag(parser)
    parser.add_argument("--metric", action="append", help="chart this, not the losses; repeatable")

    parser = _add_command(commands, "watch", "follow a run until it ends", "adapters")
    _add_path(parser)
    parser.add_argument("--interval", type=float, default=1.0, help="seconds between looks (1)")

    parser = _add_command(commands, "html", "write one self-contained page", "sweep -o sweep.html")
    _add_paths(parser)
    _add_monitor_flags(parser)
    parser.add_argument(
        "-o", "--output", default="report.html", metavar="FILE", help="(report.html)"
    )
    parser.add_argument(
        "--share", action="store_true", help="without paths, host, prompts or rows of data"
    )

    parser = _add_command(commands, "export", "write a row for each step", "adapters --format csv")
    _add_path(parser)
    parser.add_argument(
        "--format", choices=("csv", "jsonl"), help="default: by FILE's name, or csv"
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="default: standard output")
    parser.add_argument("--all", action="store_true", help="every run there, not only the newest")
    parser.add_argument("--runs", action="store_true", help="a row for each run, with its settings")
    parser.add_argument("--rank", type=int, help="whose journal to export (0)")
    parser.add_argument("--system", action="store_true", help="the machine's samples, by seconds")


def _add_housekeeping_commands(commands: Commands) -> None:
    parser = _add_command(
        commands, "label", "give a run a name, tags and a note", "3f9a --tag keep --note 'for v2'"
    )
    parser.add_argument("path", metavar="RUN", help="a run's folder or id")
    parser.add_argument("--name", help="'' brings back the first one")
    parser.add_argument("--tag", action="append", help="add this; repeatable")
    parser.add_argument("--untag", action="append", metavar="TAG", help="remove this; repeatable")
    parser.add_argument("--note", help="'' removes it")

    parser = _add_command(
        commands, "clean", "list the files that can go, or delete them", "sweep --numbered --yes"
    )
    _add_json_flag(parser)
    parser.add_argument("paths", nargs="*", metavar="PATH", help=_RUNS_HELP)
    parser.add_argument("--numbered", action="store_true", help="also the saves along the way")
    parser.add_argument(
        "--run", action="append", help="this whole run, best weights too; repeatable"
    )
    parser.add_argument("--yes", action="store_true", help="delete them")

    parser = _add_command(
        commands, "sync", "send stored runs to trackers", "adapters --report-to wandb"
    )
    parser.add_argument(
        "path",
        nargs="?",
        metavar="PATH",
        help="a run, the end of its id, or a folder of runs (default: the latest run below here)",
    )
    parser.add_argument("--report-to", required=True, metavar="NAMES", help="trackers, by commas")
    parser.add_argument("--again", action="store_true", help="also send what they already have")

    parser = _add_command(
        commands,
        "import",
        "make runs from what other programs logged",
        "nohup.out --log-dir imported",
    )
    parser.add_argument(
        "log",
        metavar="LOG",
        help="a console log or -, a notebook, TensorBoard events or a trainer_state.json",
    )
    parser.add_argument("--log-dir", default=".", metavar="DIR", help="runs go in DIR/runs (.)")
    parser.add_argument("--name", help="default: the log's name")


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
    parser.add_argument("--monitor", metavar="KEY", help="the metric that decides the best")
    parser.add_argument("--mode", choices=("min", "max"), help="whether low or high is better")


def _add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _add_eval_flags(parser: argparse.ArgumentParser, command: str) -> None:
    """Add the flags that `eval` and `ship` share."""
    for name, flag in EVAL_FLAGS.items():
        if command == "eval" or not flag.is_eval_only:
            parser.add_argument(f"--{name.replace('_', '-')}", **flag.argparse_options)
    _add_json_flag(parser)
