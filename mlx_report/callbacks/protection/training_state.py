"""Saving and restoring the optimizer's state and the user's own state for a checkpoint."""

from collections.abc import Mapping
from typing import Any

from mlx_report.callbacks.protection.serialization import check_serializable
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
            # A model that is not trained, such as a target network, may be paired with None.
            members = {name: member for name, member in optimizer.items() if member is not None}
            self._optimizer = _OptimizerGroup(members)
        elif isinstance(optimizer, list | tuple):
            self._optimizer = _OptimizerGroup(dict(enumerate(optimizer)))
        self._members = _flatten_optimizers(self._optimizer)
        self._initial_learning_rates = self.get_learning_rates()

    @property
    def has_schedule(self) -> bool:
        """Whether a hyperparameter, such as the learning rate, is a function of the step."""
        return any(getattr(member, "_schedulers", None) for member in self._members)

    def get_learning_rates(self) -> list[float]:
        """Return the current learning rate of each optimizer that has one."""
        return [float(state["learning_rate"]) for state in self._get_states_with_learning_rate()]

    def get_update_counts(self) -> list[Any]:
        """Return each optimizer's step counter, which is an array that may still be lazy."""
        return [member.state.get("step") for member in self._members]

    def _get_states_with_learning_rate(self) -> list[dict[str, Any]]:
        return [member.state for member in self._members if "learning_rate" in member.state]

    def _describe_type(self) -> str:
        """Return the optimizer's class name or, for several, their names and class names."""
        if isinstance(self._optimizer, _OptimizerGroup):
            return self._optimizer.kind
        return type(self._optimizer).__name__

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizer's type, its state, and the learning rates that it started with."""
        return {
            "kind": self._describe_type(),
            "state": self._optimizer.state,
            "given_rates": self._initial_learning_rates,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the optimizer's state.

        Each saved learning rate is restored too, with any changes that the loop made to it, unless
        its optimizer was created with a different learning rate this time.

        Raises:
            UsageError: The state is of another type of optimizer.
        """
        if state.get("kind") not in (None, self._describe_type()):
            change = f"{state['kind']} -> {self._describe_type()}"
            raise UsageError(f"cannot resume with a changed optimizer ({change})")
        current_rates = [
            member["learning_rate"] for member in self._get_states_with_learning_rate()
        ]
        # Assigning makes the optimizer fill in whatever the checkpoint lacks.
        self._optimizer.state = _copy_in_place(self._optimizer.state, state["state"])
        saved_rates = state["given_rates"] or self._initial_learning_rates
        for index, member in enumerate(self._get_states_with_learning_rate()):
            if saved_rates[index : index + 1] != [self._initial_learning_rates[index]]:
                member["learning_rate"] = current_rates[index]


class _OptimizerGroup:
    """Gives named optimizers, such as a GAN's two, the `state` of a single one."""

    def __init__(self, by_name: Mapping[Any, Any]) -> None:
        names = sorted(by_name, key=str)
        self.optimizers = [by_name[name] for name in names]
        self.kind = ", ".join(f"{name}: {type(by_name[name]).__name__}" for name in names)

    @property
    def state(self) -> dict[str, Any]:
        return {"states": [optimizer.state for optimizer in self.optimizers]}

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        for optimizer, member_state in zip(self.optimizers, state["states"], strict=True):
            optimizer.state = member_state


def _flatten_optimizers(optimizer: Any) -> list[Any]:
    """List the members of a group or a `MultiOptimizer`, or else the optimizer itself."""
    if hasattr(optimizer, "optimizers"):
        return [single for member in optimizer.optimizers for single in _flatten_optimizers(member)]
    is_torch = hasattr(optimizer, "param_groups")
    has_state = isinstance(getattr(optimizer, "state", None), dict)
    if is_torch or is_module(optimizer) or not has_state:
        raise UsageError(
            "optimizer must be an MLX optimizer, or a list or dict of them, not "
            f"{type(optimizer).__name__}"
        )
    return [optimizer]


def _copy_in_place(live: Any, saved: Any) -> Any:
    """Copy a saved tree into the existing dicts and lists, and return the result.

    The containers must stay the same objects, since a compiled step holds references to them.
    """
    if isinstance(live, dict) and isinstance(saved, dict):
        live.update({key: _copy_in_place(live.get(key), value) for key, value in saved.items()})
        return live
    if isinstance(live, list) and isinstance(saved, list) and len(live) == len(saved):
        live[:] = map(_copy_in_place, live, saved)
        return live
    return saved


class UserState:
    """The dict behind `Protector.state`. Entries that cannot be saved are skipped."""

    def __init__(self) -> None:
        self.values: dict[Any, Any] = {}
        self._skipped_keys: set[str] = set()

    def state_dict(self) -> dict[str, Any]:
        """Return the entries that can be saved, and the keys of those that cannot."""
        savable = {
            key: value for key, value in self.values.items() if self._check_savable(key, value)
        }
        return {"values": savable, "left_out": self._skipped_keys}

    def _check_savable(self, key: Any, value: Any) -> bool:
        """Return whether an entry can be saved. If not, remember its key and warn once."""
        try:
            check_serializable((key, value))
        except (TypeError, RecursionError) as error:
            if repr(key) not in self._skipped_keys:
                self._skipped_keys.add(repr(key))
                warn(
                    f"state[{key!r}] is not saved in checkpoints: {error}. Supported types are "
                    "numbers, strings, arrays, NumPy generators, and lists, tuples, sets and "
                    "dicts of those"
                )
            return False
        return True

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the saved entries, and warn about those that could not be saved."""
        self.values.update(state["values"])
        for key in sorted(state["left_out"]):
            warn(f"state[{key}] could not be saved, so the resume may not be exact")
