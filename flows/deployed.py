"""The flows that deployments run. Each run reads the config file afresh."""

import logging
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from prefect import flow
from pydantic import Field

from ..core.errors import UserError
from .artifacts import forwarding_logs, showing_progress
from .cluster import ray_address, task_runner, using_cluster
from .config import ALL, Config
from .dag import build_index, run_dag, task
from .run import Run
from .stages import Step

log = logging.getLogger(__name__)

RUNNER_PID = "DOMAINBRIDGE_RUNNER_PID"

ConfigFile = Annotated[str, Field(description="The path of the domainbridge.toml to read.")]
DomainName = Annotated[str, Field(description="A domain in that file, or `all` for every one.")]
Overrides = Annotated[
    dict[str, Any] | None,
    Field(
        description='Settings for this run alone, with the keys of `--set`, such as {"seed": 1}.'
    ),
]
Redo = Annotated[
    Step | None,
    Field(description="Compute this stage and those after it again, even if up to date."),
]
Anew = Annotated[bool, Field(description="Delete the index and build it anew.")]
Force = Annotated[
    bool, Field(description="Publish even if the inputs shrank or the model changed sharply.")
]


@flow(name="build-index", flow_run_name="{domain}", task_runner=task_runner())
def build_index_flow(
    config: ConfigFile, domain: DomainName = ALL, settings: Overrides = None, redo: Anew = False
) -> None:
    """Bring the index of the pool's captions up to date."""
    _run_domains(config, domain, settings or {}, "index", "index" if redo else None, force=False)


@flow(name="build-aux", flow_run_name="{domain}", task_runner=task_runner())
def build_aux_flow(
    config: ConfigFile,
    domain: DomainName = ALL,
    settings: Overrides = None,
    redo: Redo = None,
    force: Force = False,
) -> None:
    """Retrieve auxiliary images in the target's style, and publish them as shards."""
    _run_domains(config, domain, settings or {}, "build-aux", redo, force)


@flow(name="adapt", flow_run_name="{domain}", task_runner=task_runner())
def adapt_flow(
    config: ConfigFile,
    domain: DomainName = ALL,
    settings: Overrides = None,
    redo: Redo = None,
    force: Force = False,
) -> None:
    """Retrieve, fine-tune and distil, and publish the classifier with its predictions."""
    _run_domains(config, domain, settings or {}, "distill", redo, force)


def run_domain(config: Config, name: str, overrides: dict[str, Any], **options: Any) -> None:
    request = config.request(name, overrides, **options)
    with forwarding_logs():
        request.check()
        run = Run(request)
        run.check_models()
        log.info("%s", run_dag(run).render())


domain_task = task(name="domain", task_run_name="{name}")(run_domain)


def _run_domains(
    path: str, domain: str, overrides: dict[str, Any], until: Step, redo: Step | None, force: bool
) -> None:
    _end_with_runner()
    config = Config(Path(path))
    names, options = config.names(domain), {"until": until, "guarded": not force}
    chosen = [config.domains[name] for name in names]
    inputs = [*filter(None, [config.pool]), *(path for one in names for path in config.images(one))]
    with using_cluster(inputs, [config.locate(one.out) for one in chosen]):
        if until == "index":
            _index(config, names, overrides, redo == "index")
        elif domain != ALL:
            run_domain(config, domain, overrides, redo=redo, **options)
        else:
            with suppress(UserError):  # Each domain that needs the index will say so itself.
                _index(config, names, overrides, redo == "index")
            _run_all(config, overrides, redo="build-aux" if redo == "index" else redo, **options)


def _index(config: Config, names: list[str], overrides: dict[str, Any], redo: bool) -> None:
    """Domains share the pool, so its index is built once, ahead of them."""
    distinct = dict.fromkeys(config.settings(name, overrides) for name in names)
    wanted = [settings for settings in distinct if settings.retrieval.enabled]
    if config.pool:
        with forwarding_logs(), showing_progress("pool"):
            for at, settings in enumerate(wanted):
                build_index(config.pool, settings, redo and not at)


def _run_all(config: Config, overrides: dict[str, Any], **options: Any) -> None:
    """One domain's failure fails the run, once the others have had their turn."""
    calls = [{"config": config, "name": name, "overrides": overrides} for name in config.domains]
    if ray_address():
        futures = [domain_task.submit(**call, **options) for call in calls]
        for future in futures:
            future.wait()
        states = [future.state for future in futures]
    else:
        states = [domain_task(**call, **options, return_state=True) for call in calls]
    failures = [
        f"{name}: {state.result(raise_on_failure=False)}"
        for name, state in zip(config.domains, states, strict=True)
        if not state.is_completed()
    ]
    if failures:
        raise UserError(f"{len(failures)} of {len(states)} domains failed. {' '.join(failures)}")


def _end_with_runner() -> None:
    """A run must not go on unseen after the `serve` that started it has been killed."""

    def watch(runner: int) -> None:
        while os.getppid() == runner:
            time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)

    if runner := os.environ.get(RUNNER_PID):
        threading.Thread(target=watch, args=[int(runner)], daemon=True).start()
