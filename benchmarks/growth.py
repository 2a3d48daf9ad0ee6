"""Every command at a small and a large size, from the command line, Python and a deployment.

python -m benchmarks.growth

The models are tiny and random and the images generated, so that what grows is the product's own
work. Each interface starts from an empty home; Python makes all its calls in one process.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np

from domainbridge import api
from domainbridge.core.storage import write_json
from tests.tiny import paint, write_tiny_models

from .measuring import COMMAND, RESULTS, watched

SIZES = {"200 images, 10 classes": (20, 10), "20,010 images, 345 classes": (58, 345)}
POOL_PER_CLASS = 6
KEEP_EVERYTHING = {"retrieval.relevance_filter": False, "retrieval.concept_filter": False}
"""Random weights would fail the filters that need meaning, and leave nothing to train on."""
CONFIG = """
pool.source = "pool"
domains.timed = {images = "images", classes = "classes.txt", out = "deployed/out"}
[settings]
"""
DEPLOYED = {
    "index": "build-index",
    "build-aux": "build-aux",
    "finetune and distill": "adapt",
    "run, with nothing to do": "adapt",
}


def lay_out(folder: Path, per_class: int, classes: int) -> None:
    random = np.random.default_rng(0)
    colours = {f"kind_{number}": random.integers(256, size=3) for number in range(classes)}
    paint(folder / "images", per_class, 0, colours)
    for image in paint(folder / "pool", POOL_PER_CLASS, 1, colours).glob("*/*.png"):
        image.with_suffix(".txt").write_text(image.parent.name.replace("_", " "))
    (folder / "classes.txt").write_text("\n".join(colours))


def by_command_line(data: Path, settings: dict[str, Any]) -> dict[str, Any]:
    images, pool, work = data / "images", data / "pool", data / "command"
    chosen = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
    task = [
        images,
        "--classes",
        data / "classes.txt",
        "--pool",
        pool,
        "--out",
        work / "out",
        *chosen,
    ]
    commands = {
        "--help": ["--help"],
        "index": ["index", pool, *chosen],
        "search": ["search", pool, "kind 1", *chosen],
        "build-aux": ["build-aux", *task],
        "finetune": ["finetune", *task],
        "distill": ["distill", *task],
        "run, with nothing to do": ["run", *task],
        "predict": ["predict", work / "out/student", images, "--out", work / "again.csv"],
        "evaluate": ["evaluate", work / "again.csv", images],
        "sample": ["sample", work / "out"],
        "export": ["export", work / "out/student", "--onnx", work / "student.onnx"],
        "rollback": ["rollback", work / "out"],
        "train-source": ["train-source", images, "--out", work / "source", *chosen],
    }
    home = {"DOMAINBRIDGE_HOME": str(work / "home")}
    return {name: watched([COMMAND, *command], home)[0] for name, command in commands.items()}


def in_python(data: Path, settings: dict[str, Any]) -> dict[str, float]:
    images, pool, work = data / "images", data / "pool", data / "python"
    task = {
        "classes": data / "classes.txt",
        "pool": pool,
        "out": work / "out",
        "settings": settings,
    }
    calls = {
        "index": lambda: api.index(pool, settings),
        "search": lambda: api.search(pool, "kind 1", settings=settings),
        "build-aux": lambda: api.build_aux(images, **task),
        "finetune": lambda: api.finetune(images, **task),
        "distill": lambda: api.distill(images, **task),
        "run, with nothing to do": lambda: api.run(images, **task),
        "predict": lambda: api.predict(work / "out/student", images, work / "again.csv"),
        "evaluate": lambda: api.evaluate(work / "again.csv", images),
        "sample": lambda: api.sample(work / "out"),
        "export": lambda: api.export(work / "out/student", work / "student.onnx"),
        "rollback": lambda: api.rollback(work / "out"),
        "train-source": lambda: api.train_source(images, work / "source", settings),
    }
    seconds = {}
    for name, call in calls.items():
        started = time.perf_counter()
        call()
        seconds[name] = round(time.perf_counter() - started, 1)
    return seconds


def as_deployments(data: Path, settings: dict[str, Any]) -> dict[str, float]:
    """From `prefect deployment run` to its end, under a `serve` that is already up."""
    lines = [f"{key} = {json.dumps(value)}\n" for key, value in settings.items()]
    (config := data / "domainbridge.toml").write_text(CONFIG + "".join(lines))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = os.environ | {"DOMAINBRIDGE_HOME": str(data / "deployed/home")}
    serve = [COMMAND, "serve", "--config", config, "--port", str(port)]
    trigger = [COMMAND.with_name("prefect"), "deployment", "run", "--watch", "--watch-interval=1"]
    client = {"PREFECT_API_URL": f"http://127.0.0.1:{port}/api", "DO_NOT_TRACK": "1"}
    with subprocess.Popen(serve, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            next(line for line in server.stdout if "--watch" in line)
            threading.Thread(target=server.stdout.read, daemon=True).start()
            return {
                name: watched([*trigger, f"{flow}/timed"], client)[0]["seconds"]
                for name, flow in DEPLOYED.items()
            }
        finally:
            server.terminate()


def main() -> None:
    figures = {}
    for size, shape in SIZES.items():
        with tempfile.TemporaryDirectory() as scratch:
            data = Path(scratch)
            settings = write_tiny_models(data) | KEEP_EVERYTHING
            lay_out(data, *shape)
            figures[size] = {"command line": by_command_line(data, settings)}
            child = [sys.executable, "-m", "benchmarks.growth", data, json.dumps(settings)]
            printed = watched(child, {"DOMAINBRIDGE_HOME": str(data / "python/home")})[1]
            figures[size]["Python"] = json.loads(printed.splitlines()[-1])
            figures[size]["deployment"] = as_deployments(data, settings)
        write_json(RESULTS / "growth.json", figures)
        print(size, figures[size], flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(in_python(Path(sys.argv[1]), json.loads(sys.argv[2]))))
    else:
        main()
