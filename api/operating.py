"""Keeping domains current with Prefect."""

from collections.abc import Callable
from typing import Any

from ..core.errors import UserError
from .arguments import PathArgument, as_path

CONFIG_FILE = "domainbridge.toml"


def serve(
    config: PathArgument = CONFIG_FILE, port: int = 4200, announce: Callable[[str], object] = print
) -> None:
    """Run the config file's deployments and schedules until interrupted.

    A Prefect server and UI are started on `port`, unless `PREFECT_API_URL` names one. Once all is
    ready, `announce` is given the URL and commands to try.
    """
    from ..flows.config import Config

    checked = Config(as_path(config))
    from ..flows.deployments import serve

    serve(checked, port, announce)


def deploy(work_pool: str, config: PathArgument = CONFIG_FILE) -> list[str]:
    """Register the deployments on your own server, for a work pool. Returns their names."""
    from ..flows.config import Config

    checked = Config(as_path(config))
    from ..flows.deployments import deploy

    return deploy(checked, work_pool)


def rollback(out: PathArgument) -> dict[str, Any]:
    """Put an output folder's previous version back. Returns that version's `run.json`."""
    from ..flows.output import OutputFolder

    folder = OutputFolder(as_path(out).resolve())
    if folder.current() is None:
        raise UserError(f"No run has published anything in {out}: name a run's output folder.")
    with folder.locked():
        return folder.rollback().record
