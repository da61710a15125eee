"""Choose the server, workspace, project and run id that a run is sent to on a hosted service."""

from dataclasses import asdict, dataclass
from typing import Self
from urllib.parse import parse_qsl, urlencode

from mlx_report.runs.layout import read_header
from mlx_report.runs.records import RunInfo
from mlx_report.utils.messages import UsageError
from mlx_report.utils.system.secrets import Masker


@dataclass(frozen=True, kw_only=True)
class RunDestination:
    """One run on one server. A part that is None is left to the SDK."""

    server: str | None = None
    workspace: str | None = None
    project: str | None = None
    run_id: str | None = None

    def encode(self) -> str:
        """Return the destination as the string that is stored with a sync offset."""
        parts = {name: value for name, value in asdict(self).items() if value}
        if self.server:
            parts["server"] = Masker().mask_text(self.server)
        return urlencode(parts, safe=":/")

    @classmethod
    def decode(cls, name: str) -> Self:
        """Parse the result of `encode`."""
        return cls(**dict(parse_qsl(name)))


def choose_destination(
    info: RunInfo, configured: RunDestination, default: RunDestination, earlier: str | None
) -> RunDestination:
    """Combine the SDK's current settings with the place that the run first went to.

    A part that is not configured now stays as it was. So a command in another shell continues the
    same run, and does not copy it into the SDK's default project.

    Args:
        configured: The parts that the user has set for the SDK.
        default: The server and the project for a run that has not been sent before.
        earlier: The encoded first destination, if there is one.
    """
    first = RunDestination.decode(earlier) if earlier else default
    server = configured.server or first.server
    workspace = configured.workspace or first.workspace
    # The run's own project outranks the SDK's setting, as an argument of `init` does.
    if not info.project:
        project = configured.project or first.project
    elif info.project == read_header(info.path).project:
        project = first.project
    else:  # A resumed or chained reporter names another one.
        project = default.project
    run_id = configured.run_id
    first_run_here = RunDestination(
        server=server, workspace=workspace, project=project, run_id=first.run_id
    )
    if run_id is None and first_run_here.encode() == earlier:
        run_id = first.run_id
    return RunDestination(
        server=server, workspace=workspace, project=project, run_id=run_id or info.id
    )


def check_server(destination: RunDestination, current: str, variable: str) -> None:
    """Refuse to send a run from a private server to the SDK's public one by default.

    Raises:
        UsageError: The SDK would connect to another server than the destination's.
    """
    if destination.server != current:
        raise UsageError(
            f"this run was logged to {destination.server}. Set {variable} to continue logging there"
        )
