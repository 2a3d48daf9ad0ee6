"""Spread tasks over the Ray cluster that `RAY_ADDRESS` names."""

import os
import tempfile
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from prefect.settings import get_current_settings
from prefect.task_runners import TaskRunner

from ..core.errors import UserError
from ..core.progress import track
from ..core.storage import home
from ..index.spread import spreading
from .dag import task

PROBE_SECONDS = 120


def ray_address() -> str | None:
    return os.environ.get("RAY_ADDRESS") or None


def task_runner() -> TaskRunner[Any] | None:
    """Ray's, if there is a cluster to use."""
    if not ray_address():
        return None
    if not find_spec("prefect_ray"):
        raise UserError("RAY_ADDRESS is set: install domainbridge's `ray` extra, or unset it.")
    from prefect_ray import RayTaskRunner

    shared = {"DOMAINBRIDGE_HOME": str(home()), "DO_NOT_TRACK": "1"}
    options = {"runtime_env": {"env_vars": shared}, "log_to_driver": False}
    return RayTaskRunner(ray_address(), options)


@contextmanager
def using_cluster(inputs: Iterable[str | Path], outputs: Iterable[Path]) -> Generator[None]:
    """Within a flow, send index parts, downloads and submitted tasks to the cluster, if any.

    Each task has a node, or one of its GPUs, to itself. A task never waits for another, since
    those that held the GPUs could wait for ever.
    """
    if not ray_address():
        yield
        return
    import ray
    from prefect_ray.context import remote_options

    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    check_nodes(nodes, [path for path in inputs if Path(path).exists()], [home(), *outputs])
    sizes = [(node["Resources"]["CPU"], node["Resources"].get("GPU", 0)) for node in nodes]
    cpus = min((max(cpus // max(gpus, 1), 1) for cpus, gpus in sizes), default=1)
    gpus = int(bool(sizes) and all(gpus for _, gpus in sizes))
    with remote_options(num_cpus=cpus, num_gpus=gpus), spreading(_spread):
        yield


def check_nodes(nodes: list[Any], inputs: Sequence[str | Path], outputs: Sequence[Path]) -> None:
    """Every node must see the inputs, see a file just written in each output, and reach Prefect."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    probe, api = ray.remote(num_cpus=0)(_probe()), str(get_current_settings().api.url)
    with ExitStack() as stack:
        places = {str(path): str(path) for path in inputs}
        for path in outputs:
            folder = next(one for one in (path, *path.parents) if one.is_dir())
            token = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder, prefix="."))
            places[str(path)] = str(folder / Path(token.name).name)
        pinned = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
        asked = [probe.options(scheduling_strategy=one).remote(places, api) for one in pinned]
        for node, lack in zip(nodes, ray.get(asked, timeout=PROBE_SECONDS), strict=True):
            if lack:
                raise UserError(f"The Ray node {node['NodeManagerAddress']} {lack}.")


def _probe() -> Callable[[dict[str, str], str], str | None]:
    """A local function travels by value, so it also runs where domainbridge is not installed."""

    def probe(places: dict[str, str], api: str) -> str | None:
        if not (find_spec("domainbridge") and find_spec("prefect_ray")):
            return "lacks domainbridge with its `ray` extra: install it there"
        for place, witness in places.items():
            if not Path(witness).exists():
                return f"does not share {place}: put it on storage that every node mounts there"
        import httpx

        try:
            httpx.get(f"{api}/health")
        except httpx.TransportError:
            return f"cannot reach {api}: set PREFECT_API_URL to a server that every node reaches"
        return None

    return probe


@task(name="piece")
def _run_piece(work: Callable[[], Any]) -> Any:
    return work()


def _spread(function: Callable[[Any], Any], pieces: Sequence[Any]) -> list[Any]:
    """Ray runs a piece again if its worker dies."""
    futures = [_run_piece.submit(partial(function, piece)) for piece in pieces]
    return [future.result() for future in track(futures, "Waiting for the cluster", len(futures))]
