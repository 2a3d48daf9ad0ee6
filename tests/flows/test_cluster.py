"""A real Ray cluster of two nodes, on loopback."""

import json
import os
import subprocess
import sys
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from domainbridge.flows.connection import connected
from domainbridge.flows.deployed import build_aux_flow

DOMAIN = '[domains.{0}]\nimages = "{0}"\nclasses = "red,green,deep_blue"\nout = "out/{0}"\n'
CLUSTER = """
import sys
from ray.cluster_utils import Cluster
cluster = Cluster()
for _ in range(2):
    cluster.add_node(num_cpus=1, num_gpus=0, include_dashboard=False, object_store_memory=80 << 20)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""
DRIVER = """
import sys
from pathlib import Path
import pytest, ray
from prefect import get_client
from domainbridge.api import UserError
from domainbridge.flows.cluster import check_nodes
from domainbridge.flows.connection import connected
from domainbridge.flows.deployed import build_aux_flow
with connected():
    build_aux_flow("domainbridge.toml", "one")
    build_aux_flow("domainbridge.toml", "all")
    with get_client(sync_client=True) as client:
        print(*(run.name for run in client.read_task_runs()))
    ray.init()
    # A relative path names another folder on the nodes, as an unshared mount would.
    with pytest.raises(UserError, match="does not share out"):
        check_nodes(ray.nodes(), [], [Path("out")])
"""


@pytest.fixture
def cluster(tmp_path):
    # Without this file, a Ray head asks cloud metadata services where it is running.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    private = {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Listen on loopback.
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command, env = [sys.executable, "-c", CLUSTER], os.environ | private
    with subprocess.Popen(command, env=env, cwd=tmp_path, **pipes) as process:
        process.env = env | {"RAY_ADDRESS": process.stdout.readline().strip()}
        yield process


@pytest.fixture
def web_pool(tmp_path, lay_out):
    """Two tables of URLs on a server of our own."""
    files = lay_out(tmp_path / "site") / "pool"
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=files)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    host = f"127.0.0.1:{server.server_port}"
    rows = [
        f"http://{host}/{image.relative_to(files).as_posix()},{image.with_suffix('.txt').read_text()}"
        for image in sorted(files.glob("*/*.png"))
    ]
    (tmp_path / "tables").mkdir()
    for part in range(2):
        (tmp_path / f"tables/{part}.csv").write_text("\n".join(["url,caption", *rows[part::2]]))
    yield tmp_path / "tables", host
    server.shutdown()


def kill_the_worker_of_a_domain(cluster, driver, started):
    while not list(started.glob("*")):
        assert driver.poll() is None
        time.sleep(0.02)
    for process in psutil.Process(cluster.pid).children(recursive=True):
        if process.status() != "zombie" and "".join(process.cmdline()).startswith("ray::domain"):
            process.kill()
            yield process.pid


def test_a_cluster_gives_the_same_shards_even_when_a_worker_is_killed(
    tmp_path, cluster, web_pool, paint, quick, fresh_home
):
    pool, host = web_pool
    settings = quick | {"download.allow_hosts": [host]}
    lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
    domains = DOMAIN.format("one") + DOMAIN.format("two")
    config = f"[pool]\nsource = '{pool}'\n[settings]\n{lines}{domains}"
    for place in (tmp_path / "spread", tmp_path / "alone"):
        paint(place / "one", 4, seed=1), paint(place / "two", 4, seed=2)
        (place / "domainbridge.toml").write_text(config)

    spread, env = tmp_path / "spread", cluster.env | {"DOMAINBRIDGE_HOME": str(tmp_path / "shared")}
    command = [sys.executable, "-c", DRIVER]
    with subprocess.Popen(
        command, cwd=spread, env=env, stdout=subprocess.PIPE, text=True
    ) as driver:
        started = spread / "out/two/.domainbridge/stages/build-aux"
        killed = list(kill_the_worker_of_a_domain(cluster, driver, started))
        tasks = driver.stdout.read().split()
    assert killed and driver.returncode == 0
    assert sum(name.startswith("piece") for name in tasks) == 3, "two parts and the downloads"

    with connected():
        build_aux_flow(str(tmp_path / "alone/domainbridge.toml"))

    def shards(place):
        return {p.relative_to(place): p.read_bytes() for p in place.glob("out/*/auxiliary/*/*.tar")}

    assert shards(spread) == shards(tmp_path / "alone") != {}
