"""Register a config file's deployments: for a runner in this process, or for a work pool."""

import asyncio
import logging
import os
import shlex
import shutil
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import filterfalse
from pathlib import Path

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterTags
from prefect.client.schemas.responses import DeploymentResponse
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.schedules import Cron, Schedule
from prefect.settings import get_current_settings
from prefect.types.entrypoint import EntrypointType

from ..core.errors import UserError
from ..core.storage import key_of
from .config import ALL, Config
from .connection import OwnServer, users_server, using
from .deployed import RUNNER_PID, adapt_flow, build_aux_flow, build_index_flow

log = logging.getLogger(__name__)

TRAINING_QUEUE = "domainbridge-training"
POLL_SECONDS = 2


def serve(config: Config, port: int, announce: Callable[[str], object]) -> None:
    """Run the deployments until interrupted, with a server and UI unless the user has one."""
    wanted = _define(config)
    for name in config.domains:
        for missing in filterfalse(Path.exists, config.images(name)):
            log.warning("%s: %s does not exist yet.", name, missing)
    with ExitStack() as stack:
        own = not users_server()
        if own:
            server = OwnServer(port)
            stack.callback(server.stop)
            stack.enter_context(using(server))
        # Pausing on shutdown, as Prefect does by default, would end the schedules with a restart.
        runner = Runner(
            limit=config.contents.jobs, pause_on_shutdown=False, query_seconds=POLL_SECONDS
        )
        _reconcile(config, wanted, own)
        for deployment in wanted:
            runner.add_deployment(deployment)
        os.environ[RUNNER_PID] = str(os.getpid())
        stack.callback(os.environ.pop, RUNNER_PID)
        announce(_instructions(config, wanted))
        with suppress(KeyboardInterrupt):
            asyncio.run(runner.start())


def deploy(config: Config, work_pool: str) -> list[str]:
    """Register the deployments for the workers of `work_pool`, and return their names."""
    wanted = _define(config)
    if not users_server():
        raise UserError("deploy needs your Prefect server: set PREFECT_API_URL, or use `serve`.")
    _limit_training(work_pool, config.contents.jobs)
    _reconcile(config, wanted, own_server=False)
    for deployment in wanted:
        deployment.work_pool_name = work_pool
        if deployment.flow_name == adapt_flow.name:
            deployment.work_queue_name = TRAINING_QUEUE
        deployment.apply()
    return [deployment.full_name for deployment in wanted]


def _define(config: Config) -> list[RunnerDeployment]:
    flows = [build_index_flow, build_aux_flow, adapt_flow] if config.pool else [adapt_flow]
    return [
        RunnerDeployment.from_flow(
            flow,
            name,
            schedules=_schedules(config, name, flow.name),
            parameters={"config": str(config.path), "domain": name},
            tags=["domainbridge", _tag(config)],
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        for flow in flows
        for name in [*config.domains, ALL]
    ]


def _schedules(config: Config, name: str, flow: str) -> list[Schedule]:
    domain = config.domains.get(name)
    if not domain or not domain.schedule or domain.scheduled_flow != flow:
        return []
    try:
        return [Cron(domain.schedule, timezone=domain.timezone or config.contents.timezone)]
    except ValueError:
        raise UserError(
            f"{config.path}: the schedule of {name} is not a cron expression, such as '0 3 * * 1'."
        ) from None


def _tag(config: Config) -> str:
    """Marks the deployments that came from this file."""
    return f"config-{key_of(str(config.path))[:8]}"


def _reconcile(config: Config, wanted: list[RunnerDeployment], own_server: bool) -> None:
    """Make sure that the names are this file's to take, then remove what it no longer defines."""
    with get_client(sync_client=True) as client:
        for deployment in wanted:
            holder = _find(client, deployment.full_name)
            if holder is None or _tag(config) in holder.tags:
                continue
            source = holder.parameters.get("config")
            if own_server and source and not Path(source).exists():
                continue  # The project has been moved.
            if deployment.name != ALL:
                raise UserError(
                    f"The deployment {deployment.full_name} came from {source or 'elsewhere'}: "
                    "rename the domain, or remove it with `prefect deployment delete`."
                )
            deployment.name = f"{ALL}-{_tag(config)}"
        keep = {(deployment.entrypoint, deployment.name) for deployment in wanted}
        for old in _registered(client, config):
            if (old.entrypoint, old.name) not in keep:
                client.delete_deployment(old.id)


def _find(client: SyncPrefectClient, name: str) -> DeploymentResponse | None:
    with suppress(ObjectNotFound):
        return client.read_deployment_by_name(name)
    return None


def _registered(client: SyncPrefectClient, config: Config) -> list[DeploymentResponse]:
    ours, found = DeploymentFilter(tags=DeploymentFilterTags(all_=[_tag(config)])), []
    while page := client.read_deployments(deployment_filter=ours, offset=len(found)):
        found += page
    return found


def _limit_training(work_pool: str, jobs: int) -> None:
    with get_client(sync_client=True) as client:
        try:
            client.read_work_pool(work_pool)
        except ObjectNotFound:
            raise UserError(
                f"There is no work pool {work_pool!r}: make it with `prefect work-pool create`."
            ) from None
        try:
            queue = client.read_work_queue_by_name(TRAINING_QUEUE, work_pool)
            client.update_work_queue(queue.id, concurrency_limit=jobs)
        except ObjectNotFound:
            client.create_work_queue(
                TRAINING_QUEUE, concurrency_limit=jobs, work_pool_name=work_pool
            )


def _instructions(config: Config, deployments: list[RunnerDeployment]) -> str:
    settings = get_current_settings()
    prefect = "prefect" if shutil.which("prefect") else f"{shlex.quote(sys.executable)} -m prefect"
    first = next(iter(config.domains), None)
    shown = [one for one in deployments if one.name == first or one.parameters["domain"] == ALL]
    api = str(settings.api.url)
    return "\n".join(
        [
            f"Serving {len(deployments)} deployments from {config.path}. Ctrl-C stops.",
            f"Prefect UI: {settings.ui_url or api.removesuffix('/api')}",
            "In another terminal:",
            f"  export PREFECT_API_URL={shlex.quote(api)}",
            *(f"  {prefect} deployment run {one.full_name} --watch" for one in shown[-4:]),
        ]
    )
