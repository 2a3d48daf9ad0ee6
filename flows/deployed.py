"""The flows that deployments run. Each run reads the config file afresh."""

import logging
import os
import signal
import threading
import time
from pathlib import Path
from typing import Annotated, Any

from prefect import flow
from pydantic import Field

from ..core.errors import UserError
from .artifacts import forwarding_logs, showing_progress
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
Force = Annotated[
    bool, Field(description="Publish even if the inputs shrank or the model changed sharply.")
]


@flow(name="build-index", flow_run_name="{domain}")
def build_index_flow(
    config: ConfigFile, domain: DomainName = ALL, settings: Overrides = None, redo: Redo = None
) -> None:
    """Bring the index of the pool's captions up to date."""
    _for_each_domain(config, domain, settings, until="index", redo=redo)


@flow(name="build-aux", flow_run_name="{domain}")
def build_aux_flow(
    config: ConfigFile,
    domain: DomainName = ALL,
    settings: Overrides = None,
    redo: Redo = None,
    force: Force = False,
) -> None:
    """Retrieve auxiliary images in the target's style, and publish them as shards."""
    _for_each_domain(config, domain, settings, until="build-aux", redo=redo, guarded=not force)


@flow(name="adapt", flow_run_name="{domain}")
def adapt_flow(
    config: ConfigFile,
    domain: DomainName = ALL,
    settings: Overrides = None,
    redo: Redo = None,
    force: Force = False,
) -> None:
    """Retrieve, fine-tune and distil, and publish the classifier with its predictions."""
    _for_each_domain(config, domain, settings, until="distill", redo=redo, guarded=not force)


def run_domain(
    config: Config, name: str, overrides: dict[str, Any], options: dict[str, Any]
) -> None:
    request = config.request(name, overrides, **options)
    with forwarding_logs():
        if request.until == "index" and request.pool:
            with showing_progress(name):
                build_index(request.pool, request.settings, request.redo == "index")
        else:
            request.check()
            log.info("%s", run_dag(Run(request)).render())


domain_task = task(run_domain, name="domain", task_run_name="{name}")


def _for_each_domain(
    path: str, domain: str, overrides: dict[str, Any] | None, **options: Any
) -> None:
    """One domain's failure fails the run, once the others have had their turn."""
    _end_with_runner()
    config = Config(Path(path))
    names = config.names(domain)
    if domain != ALL:
        return run_domain(config, domain, overrides or {}, options)
    states = [
        domain_task(config, name, overrides or {}, options, return_state=True) for name in names
    ]
    failures = [
        f"{name}: {state.result(raise_on_failure=False)}"
        for name, state in zip(names, states, strict=True)
        if not state.is_completed()
    ]
    if failures:
        raise UserError(f"{len(failures)} of {len(names)} domains failed. {' '.join(failures)}")


def _end_with_runner() -> None:
    """A run must not go on unseen after the `serve` that started it has been killed."""

    def watch(runner: int) -> None:
        while os.getppid() == runner:
            time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)

    if runner := os.environ.get(RUNNER_PID):
        threading.Thread(target=watch, args=[int(runner)], daemon=True).start()
