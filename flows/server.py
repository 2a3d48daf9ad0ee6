"""The Prefect server that domainbridge starts, as a child process that ends with its parent."""

import asyncio
import os
import sys
import threading
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from filelock import FileLock

LOOPBACK_NAMES = ("127.0.0.1", "localhost")


def is_own_request(host: str, origin: str | None) -> bool:
    """Whether a request came from a program or from the UI, rather than from some web page.

    Access to the API means running code. CORS alone would stop neither a page's plain POSTs and
    websockets, which carry its `Origin`, nor a name rebound to 127.0.0.1, which shows in `Host`.
    """
    return urlsplit(f"//{host}").hostname in LOOPBACK_NAMES and origin in (None, f"http://{host}")


def guarded(app: Any) -> Any:
    from starlette.datastructures import Headers
    from starlette.responses import PlainTextResponse

    async def guard(scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "lifespan":
            headers = Headers(scope=scope)
            if not is_own_request(headers.get("host", ""), headers.get("origin")):
                refusal = PlainTextResponse("Other sites may not use this server.", 403)
                return await refusal(scope, receive, send)
        await app(scope, receive, send)

    return guard


def migrate(folder: Path) -> None:
    """Bring the database up to date, once for each version of Prefect."""
    marker, database = folder / "migrated", folder / "prefect.db"
    with FileLock(folder / "migration.lock"):
        if not marker.exists():  # A first migration that was cut short is no use.
            for file in folder.glob("prefect.db*"):
                file.unlink()
        elif database.exists() and marker.read_text() == version("prefect"):
            return
        from prefect.server.database import provide_database_interface

        asyncio.run(provide_database_interface().create_db())
        marker.write_text(version("prefect"))


def main(port: int, embedded: bool) -> None:
    serving: list[Any] = []

    def end_with_parent() -> None:
        os.read(0, 1)  # Returns once the parent closes its end, or dies in any way.
        if serving and serving[0].started:
            serving[0].should_exit = True
            threading.Event().wait(5)
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    import uvicorn
    from prefect.server.api.server import create_app

    migrate(Path(os.environ["PREFECT_HOME"]))
    app = guarded(create_app(ephemeral=embedded))
    config = uvicorn.Config(app, "127.0.0.1", port, log_level="error", timeout_graceful_shutdown=2)
    serving.append(uvicorn.Server(config))
    serving[0].run()
    os._exit(0)  # Tidying up the interpreter would keep the parent waiting.


if __name__ == "__main__":
    main(int(sys.argv[1]), embedded=sys.argv[2] == "embedded")
