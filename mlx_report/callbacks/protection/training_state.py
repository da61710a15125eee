"""The parts of training that a checkpoint has to bring back. Each saves its own state."""

from collections.abc import Mapping
from typing import Any

from mlx_report.callbacks.protection.serialization import check_tree
from mlx_report.utils.config import is_module
from mlx_report.utils.messages import UsageError, warn


class OptimizerState:
    """The moments, step count and learning rate of an MLX optimizer, or of a list or dict of them.

    Raises:
        UsageError: One of them is not an MLX optimizer.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        if isinstance(optimizer, Mapping):
            self._optimizer = _OptimizerGroup(optimizer)
        elif isinstance(optimizer, list | tuple):
            self._optimizer = _OptimizerGroup(dict(enumerate(optimizer)))
        self._members = _single_optimizers(self._optimizer)
        self._given_rates = [float(state["learning_rate"]) for state in self._states()]

    @property
    def has_schedule(self) -> bool:
        """Whether a hyperparameter, such as the learning rate, is a function of the step."""
        return any(getattr(member, "_schedulers", None) for member in self._members)

    def update_counts(self) -> list[Any]:
        """Return each optimizer's step counter, which is an array that may still be lazy."""
        return [member.state.get("step") for member in self._members]

    def _states(self) -> list[dict[str, Any]]:
        return [member.state for member in self._members if "learning_rate" in member.state]

    def _kind(self) -> str:
        if isinstance(self._optimizer, _OptimizerGroup):
            return self._optimizer.kind
        return type(self._optimizer).__name__

    def state_dict(self) -> dict[str, Any]:
        return {
            "kind": self._kind(),
            "state": self._optimizer.state,
            "given_rates": self._given_rates,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The loop's own changes to the rate come back, unless the optimizer was given another.

        Raises:
            UsageError: The state is of another kind of optimizer.
        """
        if state.get("kind") not in (None, self._kind()):
            change = f"{state['kind']} -> {self._kind()}"
            raise UsageError(f"cannot resume with a changed optimizer ({change})")
        given = [member["learning_rate"] for member in self._states()]
        # Assigning makes the optimizer fill in whatever the checkpoint lacks.
        self._optimizer.state = _overwrite(self._optimizer.state, state["state"])
        if state["given_rates"] not in (None, self._given_rates):
            for member, rate in zip(self._states(), given, strict=True):
                member["learning_rate"] = rate


class _OptimizerGroup:
    """Gives named optimizers, such as a GAN's two, the `state` of a single one."""

    def __init__(self, named: Mapping[Any, Any]) -> None:
        names = sorted(named, key=str)
        self.optimizers = [named[name] for name in names]
        self.kind = ", ".join(f"{name}: {type(named[name]).__name__}" for name in names)

    @property
    def state(self) -> dict[str, Any]:
        return {"states": [optimizer.state for optimizer in self.optimizers]}

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        for optimizer, member_state in zip(self.optimizers, state["states"], strict=True):
            optimizer.state = member_state


def _single_optimizers(optimizer: Any) -> list[Any]:
    """List the members of a group or a `MultiOptimizer`, or else the optimizer itself."""
    if hasattr(optimizer, "optimizers"):
        return [single for member in optimizer.optimizers for single in _single_optimizers(member)]
    is_torch = hasattr(optimizer, "param_groups")
    has_state = isinstance(getattr(optimizer, "state", None), dict)
    if is_torch or is_module(optimizer) or not has_state:
        raise UsageError(
            "optimizer must be an MLX optimizer, or a list or dict of them, not "
            f"{type(optimizer).__name__}"
        )
    return [optimizer]


def _overwrite(live: Any, saved: Any) -> Any:
    """Copy into the containers that are there, since a compiled step holds on to them."""
    if isinstance(live, dict) and isinstance(saved, dict):
        live.update({key: _overwrite(live.get(key), value) for key, value in saved.items()})
        return live
    if isinstance(live, list) and isinstance(saved, list) and len(live) == len(saved):
        live[:] = map(_overwrite, live, saved)
        return live
    return saved


class UserState:
    """The user's own dict. An entry that cannot be saved costs only itself."""

    def __init__(self) -> None:
        self.values: dict[Any, Any] = {}
        self._left_out: set[str] = set()

    def state_dict(self) -> dict[str, Any]:
        kept = {key: value for key, value in self.values.items() if self._is_savable(key, value)}
        return {"values": kept, "left_out": self._left_out}

    def _is_savable(self, key: Any, value: Any) -> bool:
        try:
            check_tree((key, value))
        except (TypeError, RecursionError) as error:
            if repr(key) not in self._left_out:
                self._left_out.add(repr(key))
                warn(
                    f"state[{key!r}] is left out of checkpoints: {error}. They take numbers, text, "
                    "arrays, NumPy generators, and lists, tuples, sets and dicts of those"
                )
            return False
        return True

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.values.update(state["values"])
        for key in sorted(state["left_out"]):
            warn(f"state[{key}] could not be saved, so the resume may not be exact")
