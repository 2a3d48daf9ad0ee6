"""`domainbridge serve`, driven from outside as a user would. The tests share it, in order."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import psutil
import pytest

from domainbridge.flows.server import is_own_request

DOMAINBRIDGE = [sys.executable, "-c", "from domainbridge.api.cli import main; main()"]
DOMAIN = '[domains.{0}]\nimages = "images"\nclasses = "red,green,deep_blue"\nout = "runs/{0}"\n'
WEEKLY = 'schedule = "0 3 * * 1"\ntimezone = "Europe/Berlin"\n'
# Its images are missing, so each run that the schedule starts ends at once.
TICKING = DOMAIN.format("ticking").replace('"images"', '["none"]') + 'schedule = "* * * * *"\n'


def eventually(find, seconds=150):
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.3)
    return found


class Served:
    def __init__(self, folder, settings):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.folder, self.url = folder, f"http://127.0.0.1:{self.port}"
        self.env = os.environ | {"DOMAINBRIDGE_HOME": str(folder / "home"), "DO_NOT_TRACK": "1"}
        lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
        self.head = '[pool]\nsource = "pool"\n[settings]\n' + "\n".join(lines) + "\n"

    def start(self, domains):
        (self.folder / "domainbridge.toml").write_text(self.head + domains)
        log = self.folder / "serve.log"
        with log.open("w") as file:
            command = [*DOMAINBRIDGE, "serve", "--port", str(self.port)]
            self.process = subprocess.Popen(command, cwd=self.folder, env=self.env, stdout=file)
        eventually(lambda: "--watch" in log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None
        self.banner = log.read_text()

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def call(self, *command):
        env = self.env | {"PREFECT_API_URL": f"{self.url}/api"}
        return subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True)

    def trigger(self, name):
        watch = ["--watch", "--watch-interval", "1"]
        done = self.call(sys.executable, "-m", "prefect", "deployment", "run", name, *watch)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads((self.folder / "runs/cam/run.json").read_text())

    def post(self, path, **body):
        return httpx.post(f"{self.url}/api/{path}", json=body, timeout=60).raise_for_status().json()

    def deployments(self):
        flows = {flow["id"]: flow["name"] for flow in self.post("flows/filter")}
        return {f"{flows[d['flow_id']]}/{d['name']}": d for d in self.post("deployments/filter")}

    @contextmanager
    def counting_embeddings(self):
        """Entries are replaced when written, so one that is computed again has a new inode."""

        def entries():
            files = self.folder.glob("home/cache/features/embedding-*/*")
            return {(file, file.stat().st_ino) for file in files}

        before, written = entries(), []
        yield written
        written += entries() - before


@pytest.fixture(scope="module")
def served(tmp_path_factory, lay_out, quick):
    served = Served(lay_out(tmp_path_factory.mktemp("served")), quick)
    served.start(DOMAIN.format("cam") + WEEKLY + TICKING)
    yield served
    served.stop()


def test_it_prints_what_to_try_and_describes_every_parameter(served):
    assert f"export PREFECT_API_URL={served.url}/api" in served.banner
    assert "deployment run build-aux/cam --watch" in served.banner
    flows, names = ("build-index", "build-aux", "adapt"), ("cam", "ticking", "all")
    assert set(served.deployments()) == {f"{flow}/{name}" for flow in flows for name in names}
    for deployment in served.deployments().values():
        form = deployment["parameter_openapi_schema"]["properties"]
        assert all(field["description"] for field in form.values())


def test_a_web_page_cannot_drive_the_api(served):
    def status(**headers):
        return httpx.post(f"{served.url}/api/flows/filter", headers=headers).status_code

    assert status(origin=served.url) == httpx.get(served.url).status_code == 200
    assert status(origin="https://example.org") == status(host="example.org") == 403
    assert not is_own_request("127.0.0.1:4200", "http://127.0.0.1:8000")
    assert not is_own_request("127.0.0.1:4200", "null")
    server = next(
        child
        for child in psutil.Process(served.process.pid).children()
        if "domainbridge.flows.server" in child.cmdline()
    )
    assert {c.laddr.ip for c in server.net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}


def test_re_retrieval_is_incremental_and_leaves_artifacts(served, paint):
    first = served.trigger("build-aux/cam")
    assert list(served.folder.glob("runs/cam/auxiliary/alpha-0.1/*.tar"))
    keys = {artifact["key"] for artifact in served.post("artifacts/filter")}
    assert {f"cam-{part}" for part in ("summary", "funnel", "gallery", "progress")} <= keys

    with served.counting_embeddings() as written:
        assert served.trigger("build-aux/cam") == first
    assert written == []
    assert "build-aux: up to date." in [log["message"] for log in served.post("logs/filter")]

    paint(served.folder / "images", per_class=1, seed=2)
    with served.counting_embeddings() as written:
        changes = served.trigger("build-aux/cam")["changes"]
    assert len(written) == changes["added"] == 3
    assert changes["drift"] > 0


def test_cancelling_in_the_ui_ends_the_training_and_keeps_the_last_version(served):
    out, serving = served.folder / "runs/cam", psutil.Process(served.process.pid)
    before, deployment = (out / "run.json").read_text(), served.deployments()["adapt/cam"]["id"]
    endless = {"settings": {"finetune.enabled": False, "distill.epochs": 10**6}}
    run = served.post(f"deployments/{deployment}/create_flow_run", parameters=endless)["id"]
    eventually(lambda: list(out.glob(".domainbridge/stages/distill/*")))
    (worker,) = [c for c in serving.children() if "domainbridge.flows.server" not in c.cmdline()]
    served.post(f"flow_runs/{run}/set_state", state={"type": "CANCELLING", "name": "Cancelling"})
    cancelled = {"id": {"any_": [run]}, "state": {"type": {"any_": ["CANCELLED"]}}}
    eventually(lambda: served.post("flow_runs/filter", flow_runs=cancelled), 90)
    eventually(lambda: not worker.is_running(), 45)
    assert (out / "run.json").read_text() == before and not (out / "student").exists()


def test_a_schedule_fires(served):
    ticking = {"id": {"any_": [served.deployments()["adapt/ticking"]["id"]]}}
    failed = {"state": {"type": {"any_": ["FAILED"]}}}
    run, *_ = eventually(
        lambda: served.post("flow_runs/filter", deployments=ticking, flow_runs=failed)
    )
    assert run["auto_scheduled"]
    assert "none does not exist" in run["state"]["message"]


def test_schedules_survive_a_restart_and_a_removed_domain_goes(served):
    served.stop()
    served.start(DOMAIN.format("cam") + WEEKLY)
    deployments = served.deployments()
    assert {name.split("/")[1] for name in deployments} == {"cam", "all"}
    (weekly,) = deployments["adapt/cam"]["schedules"]
    assert weekly["active"] and not deployments["adapt/cam"]["paused"]
    assert weekly["schedule"]["timezone"] == "Europe/Berlin"
    waiting = served.post(
        "flow_runs/filter", flow_runs={"state": {"type": {"any_": ["SCHEDULED"]}}}
    )
    assert {run["deployment_id"] for run in waiting} <= {deployments["adapt/cam"]["id"]}


def test_deploy_never_alters_another_files_deployments(served):
    def deploy(domains):
        (served.folder / "team.toml").write_text(domains)
        return served.call(*DOMAINBRIDGE, "deploy", "--work-pool", "team", "--config", "team.toml")

    def others():
        found = served.deployments()
        return {n: (found[n]["parameters"], found[n]["work_pool_name"]) for n in names}

    served.post("work_pools/", name="team", type="process")
    names = list(served.deployments())
    before = others()
    assert "adapt/cam came from" in deploy(DOMAIN.format("cam")).stderr
    assert deploy(DOMAIN.format("lab") + WEEKLY).returncode == 0
    assert deploy(DOMAIN.format("lab")).returncode == 0
    lab = served.deployments()["adapt/lab"]
    assert (lab["work_pool_name"], lab["schedules"]) == ("team", [])
    assert others() == before


def test_nothing_outlives_a_killed_serve(served):
    deployment = served.deployments()["build-aux/cam"]["id"]
    run = served.post(f"deployments/{deployment}/create_flow_run", parameters={"redo": "build-aux"})
    running = {"id": {"any_": [run["id"]]}, "state": {"type": {"any_": ["RUNNING"]}}}
    eventually(lambda: served.post("flow_runs/filter", flow_runs=running))
    children = psutil.Process(served.process.pid).children(recursive=True)
    assert len(children) >= 2
    served.process.kill()

    def ended(child):
        return not child.is_running() or child.status() == psutil.STATUS_ZOMBIE

    eventually(lambda: all(map(ended, children)), 30)
