"""Run a flow now, in this process. Prefect is imported only once the request has been checked."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ..core.settings import Settings
from .connection import connected, start_early
from .request import Request
from .result import Outcome
from .run import Run

T = TypeVar("T")


def run_request(request: Request) -> Outcome:
    request.check()
    start_early()
    run = Run(request)
    run.check_models()  # Importing torch takes about as long as the server's start.
    from .dag import run_dag

    name = "adapt" if request.until == "distill" else request.until
    return _as_flow(name, request.name, request.pool, [request.out], lambda: run_dag(run))


def index_pool(pool: str, settings: Settings, redo: bool) -> Path:
    from ..index.pools import pool_fingerprint

    pool_fingerprint(pool, settings)
    start_early()
    from .dag import build_index

    return _as_flow("build-index", "pool", pool, [], lambda: build_index(pool, settings, redo))


def _as_flow(
    name: str, run_name: str, pool: str | None, outputs: list[Path], work: Callable[[], T]
) -> T:
    from prefect import flow, tags

    from .artifacts import forwarding_logs
    from .cluster import task_runner, using_cluster

    @flow(name=name, flow_run_name=lambda: run_name, task_runner=task_runner())
    def once(pool: str | None, outputs: list[Path]) -> T:
        with forwarding_logs(), using_cluster([pool] if pool else [], outputs):
            return work()

    with connected(), tags("domainbridge"):
        return once(pool, outputs)
