"""The command line. Each command has a module, which is imported only when the command runs."""

import errno
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from mlx_report.cli.parser import LAUNCHERS, build_parser
from mlx_report.utils.formatting import escape_unprintable
from mlx_report.utils.messages import MissingPackageError, UsageError

_MODULES = {"eval": "evaluate", "import": "import_"}  # The others have their command's name.


def main(argv: Sequence[str] | None = None) -> int:
    """Run `mlx_report` with these arguments, and return its exit code."""
    _open_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = _dispatch(list(sys.argv[1:] if argv is None else argv))
    except (MissingPackageError, UsageError) as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
        code = 0
    except OSError as error:
        if error.filename is not None:
            return _fail(f"{error.filename}: {error.strerror}")
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # A failed write names no file.
            return _fail(str(error.strerror))
        raise
    finally:
        _flush_or_discard_output()
    return code


def lora() -> int:
    """Run the `mlx_report.lora` command, and return its exit code."""
    return main(["lora", *sys.argv[1:]])


def _open_closed_streams() -> None:
    """Point closed standard streams at /dev/null.

    After a shell's `>&-`, the next file to be opened would otherwise get what libraries print.
    """
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("r+"))  # noqa: SIM115 - for the process's life


def _flush_or_discard_output() -> None:
    """Flush the output. Discard a broken stream's, or Python would retry it and exit with 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        except ValueError:  # It has been closed.
            pass


def _dispatch(argv: list[str]) -> int:
    if argv and argv[0] in LAUNCHERS:
        from mlx_report.cli.launchers import launch

        return launch(argv[0], argv[1:])
    if argv[:1] in (["check"], ["sweep"]):  # These take the launcher's flags too.
        return int(import_module(f".{argv[0]}", __package__).main(argv[1:]))
    parser = build_parser()
    args, unknown = parser.parse_known_args(argv)
    if unknown:  # argparse would point to the help of the program, and not of the command.
        program = f"mlx_report {args.command}" if args.command else "mlx_report"
        raise UsageError(f"unrecognized arguments: {' '.join(unknown)} (see {program} --help)")
    if args.command is None:
        parser.print_help()
        return 0
    module = import_module(f".{_MODULES.get(args.command, args.command)}", __package__)
    return int(module.main(args))


def _fail(message: str) -> int:
    print(f"mlx_report: {escape_unprintable(message)}", file=sys.stderr)
    return 2
