"""Run a flow now, in this process. Prefect is imported only once the request has been checked."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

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
    if run.has_work():
        import_module("..core.clip", __package__)  # It takes about as long as the server's start.
    from .dag import run_dag

    name = "adapt" if request.until == "distill" else request.until
    inputs = {"images": str(request.images), "pool": request.pool, "out": str(request.out)}
    return _as_flow(name, request.name, inputs, lambda: run_dag(run))


def index_pool(pool: str, settings: Settings, redo: bool) -> Path:
    from ..index.pools import pool_fingerprint

    pool_fingerprint(pool, settings)
    start_early()
    from .artifacts import forwarding_logs
    from .dag import build_index

    with forwarding_logs():
        return _as_flow(
            "build-index", "pool", {"pool": pool}, lambda: build_index(pool, settings, redo)
        )


def _as_flow(name: str, run_name: str, shown: dict[str, Any], work: Callable[[], T]) -> T:
    """`shown` appears in the UI as the flow run's parameter."""
    from prefect import flow, tags

    @flow(name=name, flow_run_name=lambda: run_name, persist_result=False)
    def once(inputs: dict[str, Any]) -> T:
        return work()

    with connected(), tags("domainbridge"):
        return once(shown)
