"""One whole run from the command line, against ProDe alone done plainly.

python -m benchmarks.speed DATA/office31/amazon DATA/office31/webcam DATA/pool

The run starts with the pool indexed and its candidates' image embeddings cached, as LAION publishes
both, and with nothing else cached. The baseline, in float32, is timed for a few steps and
multiplied out. Pass --set precision=float32 to compare at equal precision.
"""

import json
import math
import os
import shutil
import sys
import tempfile
from pathlib import Path

import typer

from domainbridge.core.compute import Compute
from domainbridge.core.scan import scan_images
from domainbridge.core.settings import parse_assignments, resolve_settings
from domainbridge.core.storage import home, read_json, write_json

from .harness import Set, classes_of
from .measuring import COMMAND, RESULTS, watched

EPOCHS, BATCH = 15, 64


def forget_all_but_pool_embeddings(domain: Path) -> None:
    features = home() / "cache" / "features"
    for picture in scan_images(domain).pictures:
        for entry in features.glob(f"*/{picture.digest}"):
            entry.unlink()
    for shelf in [*features.glob("trunk-*"), features / "texts"]:
        shutil.rmtree(shelf, ignore_errors=True)
    for memory in (home() / "cache").glob("scans-*"):
        memory.unlink()


def time_the_product(model: Path, domain: Path, pool: Path, work: Path, chosen: list[str]) -> dict:
    labels = ",".join(classes_of(domain).labels)
    task = [domain, "--classes", labels, "--pool", pool, "--source-model", model, *chosen]
    figures = {"index": watched([COMMAND, "index", pool, *chosen])[0]}
    figures["first build-aux"] = watched([COMMAND, "build-aux", *task, "--out", work / "warm"])[0]
    forget_all_but_pool_embeddings(domain)
    for name in ("run", "repeat"):
        figures[name] = watched([COMMAND, "run", *task, "--out", work / "out"])[0]
    stages = read_json(work / "out" / "run.json")["stages"]
    watched(
        [COMMAND, "predict", work / "out/student", domain, "--out", work / "student.csv", *chosen]
    )
    scores = json.loads(watched([COMMAND, "evaluate", work / "student.csv", domain, "--json"])[1])
    seconds = {name: stage.get("seconds") for name, stage in stages.items()}
    return figures | {"stages": seconds, "student accuracy": round(scores["accuracy"], 2)}


def main(source: Path, domain: Path, pool: Path, steps: int = 3, values: Set = None) -> None:
    """Adapt a model of SOURCE, a labelled folder or a model folder, to DOMAIN with POOL."""
    chosen = [f"--set={value}" for value in values or []]
    dtype = Compute.choose(resolve_settings(parse_assignments(values or []))).dtype
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        os.environ["DOMAINBRIDGE_HOME"] = str(work / "home")
        if not (source / "classifier.json").exists():
            watched([COMMAND, "train-source", source, "--out", source := work / "source", *chosen])
        figures = time_the_product(source, domain, pool, work, chosen)
        count = EPOCHS * math.ceil(len(scan_images(domain).pictures) / BATCH)
    plain, step = watched([sys.executable, "-m", "benchmarks.plain_prode", domain, steps])
    seconds = round(float(step) * count)
    figures["baseline"] = plain | {"step seconds": float(step), "steps": count, "seconds": seconds}
    figures |= {"speed-up": round(seconds / figures["run"]["seconds"], 1), "cores": os.cpu_count()}
    write_json(RESULTS / f"speed-{str(dtype).removeprefix('torch.')}.json", figures)
    print(figures)


if __name__ == "__main__":
    typer.run(main)
