"""Build auxiliary shards from the sample pool served on loopback, with 35% of its links bad."""

import io
import random
import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import typer
from PIL import Image, ImageDraw

from domainbridge.core.classes import Classes
from domainbridge.core.job import Job
from domainbridge.core.scan import scan_images
from domainbridge.core.settings import resolve_settings
from domainbridge.core.sources import ImageFile
from domainbridge.core.storage import read_json
from domainbridge.index.build import build_index, drop_index
from domainbridge.index.pools import open_pool
from domainbridge.index.rows import open_rows, write_rows
from domainbridge.retrieval.build import build_auxiliary
from domainbridge.retrieval.download_memory import Memory

from .material import save

KINDS = {"good": 65, "dead": 15, "slow": 5, "html": 7.5, "placeholder": 7.5}
TIMEOUT = 5


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    images: list[ImageFile]
    requests: Counter[str]


class Handler(BaseHTTPRequestHandler):
    """Serves `/KIND/NUMBER`."""

    server: Server

    def do_GET(self) -> None:
        _, kind, number = self.path.split("/")
        self.server.requests[kind] += 1
        time.sleep(2 * TIMEOUT * (kind == "slow"))
        bodies = {"dead": b"", "html": b"<html>Sold out</html>", "placeholder": placeholder()}
        with suppress(OSError):
            self.send_response(404 if kind == "dead" else 200)
            self.end_headers()
            self.wfile.write(bodies.get(kind, self.server.images[int(number)].read()))

    def log_message(self, *_: Any) -> None:
        pass


def placeholder() -> bytes:
    image, buffer = Image.new("RGB", (160, 120), "lightgrey"), io.BytesIO()
    ImageDraw.Draw(image).text((30, 55), "Image not available", "black")
    image.save(buffer, "PNG")
    return buffer.getvalue()


def read_pool(pool: Path, scratch: Path) -> tuple[list[str], list[ImageFile]]:
    captions, images = [], []
    for number, part in enumerate(open_pool(str(pool)).parts):
        write_rows(part, scratch / f"{number}.arrow", max_unsafe=1)
        for row in open_rows(scratch / f"{number}.arrow").drop_null().to_pylist():
            captions.append(row["caption"])
            images.append(ImageFile("", Path(part.files[0].place), row["offset"], row["size"]))
    return captions, images


def run(job: Job, table: Path, server: Server, out: Path) -> dict[str, Any]:
    server.requests = Counter()
    out.mkdir()
    build_auxiliary(job, build_index(str(table), job.settings), out)
    summary = read_json(out / "summary.json")
    return {
        "requests by kind of link": dict(sorted(server.requests.items())),
        "failures by cause": summary["download_failures"],
        "images kept": summary["images"],
        "shards": len(list(out.glob("auxiliary/*/*.tar"))),
    }


def main(data: Path) -> None:
    """Retrieve for Office-31 webcam twice, from links to the images of DATA's pool."""
    with Server(("127.0.0.1", 0), Handler) as server, TemporaryDirectory() as name:
        scratch, host = Path(name), f"127.0.0.1:{server.server_port}"
        captions, server.images = read_pool(data / "pool", scratch)
        kinds = random.Random(0).choices(list(KINDS), list(KINDS.values()), k=len(captions))
        urls = [f"http://{host}/{kind}/{number}" for number, kind in enumerate(kinds)]
        pq.write_table(pa.table({"url": urls, "caption": captions}), table := scratch / "t.parquet")
        settings = resolve_settings({"download": {"allow_hosts": [host], "timeout": TIMEOUT}})
        target = data / "office31" / "webcam"
        classes = Classes.from_labels(sorted(path.name for path in target.iterdir()))
        job = Job(scan_images(target), classes, settings, ())
        threading.Thread(target=server.serve_forever, daemon=True).start()
        figures = {name: run(job, table, server, scratch / name) for name in ("first", "second")}
        server.shutdown()
        drop_index(str(table))
        memory = Memory.at_home(settings.download)
        for url in urls:
            memory.image(url).unlink(missing_ok=True)
            memory.forget_failure(url)
    save("download", figures)


if __name__ == "__main__":
    typer.run(main)
