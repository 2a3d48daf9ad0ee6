"""Find the Prefect server to use: the user's own, or one that is started here.

Every server started here keeps its runs in one database, so that one UI shows them all.
"""

import atexit
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Generator
from contextlib import contextmanager
from functools import cache
from urllib.request import getproxies_environment

from ..core.errors import UserError
from ..core.storage import home

START_SECONDS = 300
_ALWAYS = {
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": "",
    "PREFECT_SERVER_UI_API_URL": "/api",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "PREFECT_SERVER_SERVICES_DB_VACUUM_ENABLED": "events,flow_runs",
}
_EMBEDDED = {
    "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_ENABLED": "false",
}


class OwnServer:
    """A server on loopback. Without a `port` it is embedded: no UI, no scheduler, no strangers."""

    def __init__(self, port: int | None = None) -> None:
        embedded = port is None
        self.port = _claim_port(port or 0)
        self.url = f"http://127.0.0.1:{self.port}/api"
        self.folder = home() / "prefect"
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.log = self.folder / ("embedded.log" if embedded else "served.log")
        self.password = (
            secrets.token_hex() if embedded else os.environ.get("PREFECT_API_AUTH_STRING")
        )
        arguments = [str(self.port), "embedded" if embedded else "served"]
        with self.log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.server", *arguments],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env=self._environment(embedded),
                start_new_session=True,  # It outlives Ctrl-C for long enough to record the crash.
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self.alive and time.monotonic() < deadline:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", self.port)):
                    return
            time.sleep(0.05)
        raise UserError(f"The Prefect server did not start: see {self.log}.")

    def stop(self) -> None:
        if self.alive:
            self._process.communicate()

    def _environment(self, embedded: bool) -> dict[str, str]:
        """The user's Prefect settings are for their own server, and may name its database."""
        kept = {key: value for key, value in os.environ.items() if not key.startswith("PREFECT_")}
        places = {
            "PREFECT_HOME": str(self.folder),
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(self.folder / "ui"),
        }
        password = {"PREFECT_SERVER_API_AUTH_STRING": self.password} if self.password else {}
        return kept | _ALWAYS | (_EMBEDDED if embedded else {}) | places | password


def start_early() -> None:
    """Let the embedded server start on another core while this process gets ready."""
    if not os.environ.get("PREFECT_API_URL"):
        _embedded()


def users_server() -> str | None:
    """The API that the user has set, in the environment or in a profile. It must answer."""
    from prefect.client.orchestration import get_client
    from prefect.settings import get_current_settings, temporary_settings

    url = get_current_settings().api.url
    if not url:
        return None
    try:
        with temporary_settings({"client.max_retries": 0}), get_client(sync_client=True) as client:
            client.hello()
    except Exception as error:
        cause = (str(error) or type(error).__name__).splitlines()[0].partition(" for url")[0]
        raise UserError(
            f"The Prefect server at {url} cannot be used ({cause}): start it, check "
            "PREFECT_API_AUTH_STRING, or unset PREFECT_API_URL."
        ) from error
    return url


@contextmanager
def using(server: OwnServer) -> Generator[None]:
    """Point Prefect at `server` inside the block."""
    from prefect.settings import temporary_settings

    server.wait_until_ready()
    _bypass_proxy()
    updates = {
        "api.url": server.url,
        "api.auth_string": server.password,
        "results.local_storage_path": server.folder / "storage",
        "client.server_version_check_enabled": False,
        "client.csrf_support_enabled": False,
        "telemetry.enable_resource_metrics": False,
    }
    with temporary_settings(updates):  # pyright: ignore[reportArgumentType]
        yield


@contextmanager
def connected() -> Generator[None]:
    """Use the user's server, or else this process's embedded one."""
    from prefect.exceptions import PrefectHTTPStatusError

    if users_server():
        yield
        return
    server = _embedded()
    try:
        with using(server):
            yield
    except PrefectHTTPStatusError as error:
        raise UserError(
            f"The embedded Prefect server failed, as {server.log} tells: free some disk space or, "
            f"if its database is damaged, delete {server.folder} and the history of runs with it."
        ) from error


def _embedded() -> OwnServer:
    if not _start_embedded().alive:
        _start_embedded.cache_clear()
    return _start_embedded()


@cache
def _start_embedded() -> OwnServer:
    server = OwnServer()
    atexit.register(server.stop)
    return server


def _bypass_proxy() -> None:
    """Prefect's client would ask the user's web proxy for 127.0.0.1."""
    proxies = getproxies_environment()
    if proxies and proxies.get("no") != "*" and "127.0.0.1" not in proxies.get("no", ""):
        os.environ["no_proxy"] = ",".join(filter(None, [proxies.get("no"), "127.0.0.1"]))


def _claim_port(port: int) -> int:
    try:
        with socket.create_server(("127.0.0.1", port)) as probe:
            return probe.getsockname()[1]
    except OSError as error:
        raise UserError(
            f"Port {port} is not free: choose another with --port, or set PREFECT_API_URL to use "
            "a server that is running there."
        ) from error
