"""Time `build-aux` from nothing, with nothing changed, and after 5% more target images arrive.

Every run is the whole command, in a home that starts with no index and no features. The unchanged
run does no work, so its time is the overhead (Python, Prefect and its server), which is taken off
the other two.
"""

import random
import shutil
import tempfile
from pathlib import Path
from typing import Any

import typer

from domainbridge.core.sources import list_images
from domainbridge.core.storage import read_json, write_json

from .measuring import COMMAND, RESULTS, watched

NEW_SHARE = 0.05


def measure(domain: Path, pool: Path, folder: Path) -> dict[str, Any]:
    files = list(list_images(domain))
    random.Random(0).shuffle(files)
    at_first = round(len(files) / (1 + NEW_SHARE))
    images, out = folder / "images", folder / "out"
    classes = ",".join(sorted({Path(file.name).parts[0] for file in files}))
    command = [COMMAND, "build-aux", images, "--classes", classes, "--pool", pool, "--out", out]

    def timed(count: int) -> tuple[float, dict[str, Any]]:
        for number, file in enumerate(files[:count]):
            if not (copy := images / f"{number}{file.path.suffix}").exists():
                shutil.copy(file.path, copy)
        figures = watched(command, {"DOMAINBRIDGE_HOME": str(folder / "home")})[0]
        return figures["seconds"], read_json(out / "run.json")

    images.mkdir()
    first, record = timed(at_first)
    overhead, repeated = timed(at_first)
    if repeated != record:
        raise SystemExit("The unchanged run did work, so its time is not the overhead.")
    again, changed = timed(len(files))
    index = record["stages"]["index"]["seconds"]
    return {
        "images at first": at_first,
        "images added": changed["changes"]["added"],
        "first s": first,
        "of which indexing": index,
        "overhead s": overhead,
        "re-retrieval s": again,
        "share of first work": round((again - overhead) / (first - overhead), 3),
        "share without indexing": round((again - overhead) / (first - overhead - index), 3),
    }


def main(domain: Path, pool: Path) -> None:
    """Retrieve from POOL for DOMAIN, whose folders' names are the classes."""
    with tempfile.TemporaryDirectory() as folder:
        figures = measure(domain, pool, Path(folder))
    write_json(RESULTS / "re-retrieval.json", figures)
    print(figures)


if __name__ == "__main__":
    typer.run(main)
