"""Time `build-aux` from nothing, with nothing changed, and after 5% more target images arrive.

    python benchmarks/re_retrieval.py DOMAIN POOL

DOMAIN holds a folder per class; only the folders' names are used. Every run is the whole command,
in a home that starts with no index and no features. The unchanged run does no work, so its time is
the overhead (Python, Prefect and its server), which is taken off the other two.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from domainbridge.core.sources import list_images

NEW_SHARE = 0.05
COMMAND = [sys.executable, "-c", "from domainbridge.api.cli import main; main()", "build-aux"]


def measure(domain: Path, pool: Path, folder: Path, extra: list[str]) -> dict[str, Any]:
    files = list(list_images(domain))
    random.Random(0).shuffle(files)
    at_first = round(len(files) / (1 + NEW_SHARE))
    images, out = folder / "images", folder / "out"
    classes = ",".join(sorted({Path(file.name).parts[0] for file in files}))
    command = [*COMMAND, str(images), f"--classes={classes}", f"--pool={pool}", f"--out={out}"]
    environment = os.environ | {"DOMAINBRIDGE_HOME": str(folder / "home")}

    def timed(count: int) -> tuple[float, dict[str, Any]]:
        for number, file in enumerate(files[:count]):
            if not (copy := images / f"{number}{file.path.suffix}").exists():
                shutil.copy(file.path, copy)
        started = time.perf_counter()
        subprocess.run([*command, *extra], env=environment, check=True, stdout=sys.stderr)
        return time.perf_counter() - started, json.loads((out / "run.json").read_text())

    images.mkdir()
    first, record = timed(at_first)
    overhead, repeated = timed(at_first)
    if repeated != record:
        raise SystemExit("The unchanged run did work, so its time is not the overhead.")
    again, changed = timed(len(files))
    index = record["stages"]["index"]["seconds"]
    return {
        "images_at_first": at_first,
        "images_added": changed["changes"]["added"],
        "first_seconds": round(first, 1),
        "of_which_indexing": index,
        "overhead_seconds": round(overhead, 1),
        "re_retrieval_seconds": round(again, 1),
        "share_of_first_work": round((again - overhead) / (first - overhead), 3),
        "share_without_indexing": round((again - overhead) / (first - overhead - index), 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to build-aux.")
    parser.add_argument("domain", type=Path)
    parser.add_argument("pool", type=Path)
    arguments, extra = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(measure(arguments.domain, arguments.pool, Path(folder), extra), indent=2))


if __name__ == "__main__":
    main()
