"""The code that the program is exiting with, which Python does not pass to exit hooks.

Watching begins at import, because `sys.exit(main())` looks up `sys.exit` before `main` runs.
"""

import builtins
import contextlib
import dis
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

_last_exit: SystemExit | None = None
_stack_at_last_exit: list[FrameType] = []


def uncaught_exit() -> SystemExit | None:
    """Return the `SystemExit` that ended the program, if one did. Call it from an exit hook.

    Python 3.11 shows only those raised by `sys.exit`, `exit` and `quit`.
    """
    if any(map(_has_returned, _stack_at_last_exit)):  # The program caught it.
        return None
    return _last_exit


def _has_returned(frame: FrameType) -> bool:
    last_instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return last_instruction.startswith(("RETURN", "YIELD"))


def _record(error: BaseException) -> None:
    global _last_exit, _stack_at_last_exit
    if isinstance(error, SystemExit) and threading.current_thread() is threading.main_thread():
        program = sys._getframe(1).f_back  # Skip this function and its caller.
        _last_exit = error
        _stack_at_last_exit = []
        while program is not None:
            _stack_at_last_exit.append(program)
            program = program.f_back


class _RecordedExit:
    """Stands in for an exit function, and records what it raises."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.__wrapped__(*args, **kwargs)
        except SystemExit as error:
            _record(error)
            raise


def _on_unwind(code: CodeType, offset: int, error: BaseException) -> None:
    _record(error)


def _watch() -> None:
    if sys.version_info >= (3, 12):
        tool = 4  # Python reserves no purpose for this id.
        with contextlib.suppress(ValueError):  # Another tool has it.
            sys.monitoring.use_tool_id(tool, "mlx-report")
            sys.monitoring.register_callback(tool, sys.monitoring.events.PY_UNWIND, _on_unwind)
            sys.monitoring.set_events(tool, sys.monitoring.events.PY_UNWIND)
            return
    for module, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
        if hasattr(module, name):
            setattr(module, name, _RecordedExit(getattr(module, name)))


_watch()
