"""One whole run from the command line, against ProDe alone done plainly.

python -m benchmarks.speed DATA/office31/amazon DATA/office31/webcam DATA/pool

The run starts with the pool indexed and its candidates' image embeddings cached, as LAION publishes
both, and with nothing else cached. The baseline is timed for a few steps and multiplied out.
"""

import json
import math
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import typer

from domainbridge.core.scan import scan_images
from domainbridge.core.storage import home, read_json, write_json

from .harness import RESULTS, classes_of

COMMAND = str(Path(sys.executable).with_name("domainbridge"))
EPOCHS, BATCH = 15, 64


def watched(command: list, environment: dict[str, str] | None = None) -> dict:
    """A command's output, its seconds, and the peak resident memory summed over its processes."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(
        list(map(str, command)),
        env=os.environ | (environment or {}),
        stdout=subprocess.PIPE,
        text=True,
    )
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(p.memory_info().rss for p in (process, *process.children(True))))
        time.sleep(0.1)
    if process.returncode:
        raise SystemExit(f"{command} failed.")
    seconds = round(time.perf_counter() - started, 1)
    return {"seconds": seconds, "peak_gb": round(peak / 1e9, 2), "output": process.stdout.read()}


def forget_all_but_pool_embeddings(domain: Path) -> None:
    features = home() / "cache" / "features"
    for picture in scan_images(domain).pictures:
        for entry in features.glob(f"*/{picture.digest}"):
            entry.unlink()
    for shelf in [*features.glob("trunk-*"), features / "texts"]:
        shutil.rmtree(shelf, ignore_errors=True)
    for memory in (home() / "cache").glob("scans-*"):
        memory.unlink()


def main(
    source: Path, domain: Path, pool: Path, source_model: Path | None = None, steps: int = 3
) -> None:
    """Adapt a model of SOURCE (trained here unless given) to DOMAIN, with POOL."""
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        os.environ["DOMAINBRIDGE_HOME"] = str(work / "home")
        if source_model is None:
            watched([COMMAND, "train-source", source, "--out", source_model := work / "source"])
        labels = ",".join(classes_of(domain).labels)
        arguments = [domain, "--classes", labels, "--pool", pool, "--source-model", source_model]
        figures = {"index": watched([COMMAND, "index", pool])}
        figures["first build-aux"] = watched(
            [COMMAND, "build-aux", *arguments, "--out", work / "warm"]
        )
        forget_all_but_pool_embeddings(domain)
        for name in ("run", "repeat"):
            figures[name] = watched([COMMAND, "run", *arguments, "--out", work / "out"])
            figures[name]["stages"] = read_json(work / "out" / "run.json")["stages"]
        figures["baseline"] = watched(
            [sys.executable, "-m", "benchmarks.plain_prode", domain, steps]
        )
        watched([COMMAND, "predict", work / "out/student", domain, "--out", work / "student.csv"])
        scores = watched([COMMAND, "evaluate", work / "student.csv", domain, "--json"])["output"]
        count = EPOCHS * math.ceil(len(scan_images(domain).pictures) / BATCH)
    step = float(figures["baseline"]["output"])
    figures = {
        name: {key: value for key, value in one.items() if key != "output"}
        for name, one in figures.items()
    }
    figures["baseline"] |= {"step_seconds": step, "steps": count, "seconds": round(step * count)}
    figures |= {
        "speed-up": round(step * count / figures["run"]["seconds"], 1),
        "student accuracy": json.loads(scores)["accuracy"],
        "machine": f"{os.cpu_count()} cores, {platform.machine()}",
    }
    write_json(RESULTS / "speed.json", figures)
    print(figures)


if __name__ == "__main__":
    typer.run(main)
