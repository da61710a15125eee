"""The commands and their flags. It imports next to nothing, so that `--help` is instant."""

import argparse
from typing import NamedTuple, NoReturn, TypeAlias

from mlx_report import __version__
from mlx_report.utils.messages import UsageError
from mlx_report.utils.training_callback import STATUSES

Commands: TypeAlias = "argparse._SubParsersAction[_OneLineParser]"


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
_ONE_RUN = "a run's folder or id, or a folder above it to take the newest run (default: .)"
_WEIGHTS = "runs or adapter folders, folders above them, or whole models"
_MANY_RUNS = "runs' folders or ids, or folders above them (default: .)"


class _OneLineParser(argparse.ArgumentParser):
    """Its errors are one line, without the usage."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def build_parser() -> argparse.ArgumentParser:
    parser = _OneLineParser(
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
    _add_judging_commands(commands)
    _add_reading_commands(commands)
    _add_housekeeping_commands(commands)
    return parser


def _add_resume(commands: Commands) -> None:
    sub = _command(
        commands, "resume", "continue a run with its settings", "adapters/runs/ID --iters 2000"
    )
    sub.add_argument("path", metavar="RUN", help="a run's folder, or an adapter folder")
    flags = "its launcher's flags, to change some"
    sub.add_argument("flags", nargs=argparse.REMAINDER, help=flags).required = False


def _add_judging_commands(commands: Commands) -> None:
    sub = _command(commands, "compare", "rank runs and show what differs", "sweep")
    _add_paths(sub)
    _add_objective_flags(sub)
    _add_json_flag(sub)
    sub.add_argument("--metric", help="chart this, not the objective")

    sub = _command(
        commands, "eval", "score weights at their task, against three controls", "sweep --drift"
    )
    sub.add_argument("paths", nargs="+", metavar="PATH", help=_WEIGHTS)
    _add_held_out_flags(sub)
    masking = "score the answers alone (default: as trained)"
    sub.add_argument("--mask-prompt", action=argparse.BooleanOptionalAction, help=masking)
    drift = "measure what changed elsewhere: on everyday prompts, or on FILE's"
    sub.add_argument("--drift", nargs="?", const=True, metavar="FILE", help=drift)
    sub.add_argument("--numbered", action="store_true", help="also the saves along the way")
    server = "also ask this OpenAI-compatible server, and see that it gives the fine-tune"
    sub.add_argument("--endpoint", metavar="URL", help=server)
    sub.add_argument("--served-model", metavar="NAME", help="the model's name on that server")
    sub.add_argument("--report-to", metavar="NAMES", help="default: the run's own trackers")

    sub = _command(
        commands, "ship", "write a folder to hand on, and verify it", "sweep -o my-model --fuse"
    )
    sub.add_argument("path", metavar="PATH", help="a run, an adapter folder, or a sweep's folder")
    output = "a new folder, or an earlier shipment to replace"
    sub.add_argument("-o", "--output", required=True, metavar="DIR", help=output)
    sub.add_argument("--fuse", action="store_true", help="a whole model, in place of the adapter")
    bits = "fuse, with the adapted layers at 2 to 6 bits, or 8; 16 is unquantized"
    sub.add_argument("--bits", type=int, metavar="N", help=bits)
    plain = "fuse, with no layer quantized, as Transformers needs it"
    sub.add_argument("--dequantize", action="store_true", help=plain)
    gguf = "a file for llama.cpp and Ollama (default type: the smallest from Q4_K_M that passes)"
    sub.add_argument("--gguf", nargs="?", const=True, metavar="TYPE", help=gguf)
    tools = "a checkout or installation of llama.cpp (default: found on the path)"
    sub.add_argument("--llama-cpp", metavar="DIR", help=tools)
    keep = "how much of the adapter's gain the files must keep (0.9)"
    sub.add_argument("--keep", type=float, default=0.9, metavar="SHARE", help=keep)
    _add_held_out_flags(sub)


def _add_reading_commands(commands: Commands) -> None:
    sub = _command(commands, "runs", "list runs", "sweep --status finished --sort best")
    _add_paths(sub)
    _add_objective_flags(sub)
    _add_json_flag(sub)
    orders = "age (the default), best, steps, speed, memory, name, status, or any metric"
    sub.add_argument("--sort", metavar="KEY", default="age", help=orders)
    sub.add_argument("--reverse", action="store_true", help="reverse the order")
    sub.add_argument("--status", choices=STATUSES, action="append", help="keep these; repeatable")
    sub.add_argument("--name", help="keep names that hold this text or match this pattern")
    sub.add_argument("--project", help="keep this project's runs")
    sub.add_argument("--tag", action="append", help="keep runs with this tag; repeatable")
    setting = "show a setting and, given a value, keep the runs that have it; repeatable"
    sub.add_argument("--setting", action="append", metavar="KEY[=VALUE]", help=setting)

    sub = _command(commands, "show", "summarise a run", "adapters --metric grad_norm")
    _add_path(sub)
    _add_objective_flags(sub)
    _add_json_flag(sub)
    sub.add_argument("--metric", action="append", help="chart this, not the losses; repeatable")

    sub = _command(commands, "watch", "follow a run until it ends", "adapters")
    _add_path(sub)
    sub.add_argument("--interval", type=float, default=1.0, help="seconds between looks (1)")

    sub = _command(commands, "html", "write one self-contained page", "sweep -o sweep.html")
    _add_paths(sub)
    _add_objective_flags(sub)
    sub.add_argument("-o", "--output", default="report.html", metavar="FILE", help="(report.html)")
    sub.add_argument(
        "--share", action="store_true", help="without paths, host, prompts or rows of data"
    )

    sub = _command(commands, "export", "write a row for each step", "adapters --format csv")
    _add_path(sub)
    sub.add_argument("--format", choices=("csv", "jsonl"), help="default: by FILE's name, or csv")
    sub.add_argument("-o", "--output", metavar="FILE", help="default: standard output")
    sub.add_argument("--all", action="store_true", help="every run there, not only the newest")
    sub.add_argument("--runs", action="store_true", help="a row for each run, with its settings")
    sub.add_argument("--rank", type=int, help="whose journal to export (0)")
    sub.add_argument("--system", action="store_true", help="the machine's samples, by seconds")


def _add_housekeeping_commands(commands: Commands) -> None:
    sub = _command(
        commands, "label", "give a run a name, tags and a note", "3f9a --tag keep --note 'for v2'"
    )
    sub.add_argument("path", metavar="RUN", help="a run's folder or id")
    sub.add_argument("--name", help="'' brings back the first one")
    sub.add_argument("--tag", action="append", help="add this; repeatable")
    sub.add_argument("--untag", action="append", metavar="TAG", help="remove this; repeatable")
    sub.add_argument("--note", help="'' removes it")

    sub = _command(
        commands, "clean", "list the files that can go, or delete them", "sweep --numbered --yes"
    )
    _add_json_flag(sub)
    sub.add_argument("paths", nargs="*", metavar="PATH", help=_MANY_RUNS)
    sub.add_argument("--numbered", action="store_true", help="also the saves along the way")
    sub.add_argument("--run", action="append", help="this whole run, best weights too; repeatable")
    sub.add_argument("--yes", action="store_true", help="delete them")

    sub = _command(commands, "sync", "send stored runs to trackers", "adapters --report-to wandb")
    sub.add_argument(
        "path",
        nargs="?",
        metavar="PATH",
        help="a run, the end of its id, or a folder of runs (default: the latest run below here)",
    )
    sub.add_argument("--report-to", required=True, metavar="NAMES", help="trackers, by commas")
    sub.add_argument("--again", action="store_true", help="also send what they already have")

    sub = _command(
        commands,
        "import",
        "make runs from what other programs logged",
        "nohup.out --log-dir imported",
    )
    sub.add_argument(
        "log",
        metavar="LOG",
        help="a console log or -, a notebook, TensorBoard events or a trainer_state.json",
    )
    sub.add_argument("--log-dir", default=".", metavar="DIR", help="runs go in DIR/runs (.)")
    sub.add_argument("--name", help="default: the log's name")


def _command(commands: Commands, name: str, summary: str, example: str) -> argparse.ArgumentParser:
    return commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=f"example:\n  mlx_report {name} {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def _add_path(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("path", nargs="?", default=".", metavar="PATH", help=_ONE_RUN)


def _add_paths(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("paths", nargs="*", default=["."], metavar="PATH", help=_MANY_RUNS)


def _add_objective_flags(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--monitor", metavar="KEY", help="the metric that decides the best")
    sub.add_argument("--mode", choices=("min", "max"), help="whether low or high is better")


def _add_json_flag(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--json", action="store_true", help="print JSON")


def _add_held_out_flags(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--model", help="the base model (default: the one recorded)")
    sub.add_argument("--data", metavar="DIR", help="a folder or a file (default: the one recorded)")
    sub.add_argument("--split", choices=("valid", "test"), help="default: test, if there is one")
    examples = "rows to score (500; -1 is all)"
    sub.add_argument("--examples", type=int, default=500, metavar="N", help=examples)
    asking = "answer each prompt, and score that (default: where rows have prompts)"
    sub.add_argument("--generate", action=argparse.BooleanOptionalAction, help=asking)
    scorers = "label, number, json, tools, sql, text, chrf, exact, reward, or FILE.py:FUNCTION"
    sub.add_argument("--scorer", metavar="NAME", help=f"{scorers} (default: by the answers)")
    longest = "in an answer (default: by the expected ones)"
    sub.add_argument("--max-tokens", type=int, metavar="N", help=longest)
    shots = "training rows in the prompted base's prompt (8, or one for each label)"
    sub.add_argument("--shots", type=int, metavar="N", help=shots)
    sub.add_argument("--instruction", metavar="TEXT", help="what to tell the prompted base")
    options = "options for the chat template (default: prompts as in training)"
    sub.add_argument("--chat-template-config", metavar="JSON", help=options)
    separator = "what the answer follows in text rows (default: as trained, or found in the rows)"
    sub.add_argument("--answer-after", metavar="TEXT", help=separator)
    sub.add_argument("--trust-remote-code", action="store_true", help="as in mlx-lm")
    _add_json_flag(sub)
