"""SIGKILL `domainbridge run` at seeded random moments, resume it, and compare with an unbroken run.

    python -m benchmarks.kills

The models are the tests' tiny ones. A moment is a line of the unbroken run's log, and a random part
of the time until the next. Kills are chained: each hits the command that resumes from the last.
"""

import io
import json
import random
import re
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle, islice
from os import environ
from pathlib import Path
from typing import Any

import psutil
from PIL import Image

from domainbridge.core.storage import digest, write_json
from tests.tiny import COLOURS, paint, write_tiny_models

from .measuring import RESULTS

STAGES = ("index", "build-aux", "label", "finetune", "distill", "recommend", "publish")
TRAINING = ("Tuning CLIP", "Distilling")
SETTINGS = {
    # Random weights would fail the filters that need meaning.
    "retrieval.relevance_filter": False,
    "retrieval.concept_filter": False,
    "finetune.epochs": 9,
    "distill.epochs": 60,
    "distill.min_steps": 0,
}
LAUNCH = """
from domainbridge.api.cli import main
from domainbridge.core.progress import listening
with listening(lambda loop, done, total: print(f"{loop}: {total - done} left", flush=True)):
    main()
"""
"""The command's own entry point, with every step of every loop in its log."""

Event = tuple[str, str]
"""A stage, and a line of its log that reads the same in a resumed run."""
Timeline = dict[Event, float]


@dataclass
class Attempt:
    """One start of the command: when it first logged each event, and what its death left."""

    events: Timeline = field(default_factory=dict)
    log: list[str] = field(default_factory=list)
    children: list[psutil.Process] = field(default_factory=list)
    killed: bool = False


def attempt(
    arguments: Sequence[str], folder: Path, fatal: Sequence[Event] = (), delay: float = 0
) -> Attempt:
    """Run in `folder`, to the end or until `delay` seconds after the first `fatal` event."""
    made = Attempt()
    with subprocess.Popen(
        [sys.executable, "-uc", LAUNCH, "run", *arguments, f"--out={folder / 'out'}"],
        env=environ | {"DOMAINBRIDGE_HOME": str(folder / "home")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:

        def kill() -> None:
            with suppress(psutil.NoSuchProcess):
                made.children = psutil.Process(process.pid).children(recursive=True)
            process.kill()

        timer = threading.Timer(delay, kill)
        for event in _events(process.stdout, made.log):
            made.events.setdefault(event, time.monotonic())
            if event in fatal and timer.ident is None:
                timer.start()
        timer.cancel()
    if process.returncode > 0:
        raise RuntimeError("".join(made.log[-30:]))
    made.killed = process.returncode < 0
    return made


def _events(lines: Any, log: list[str]) -> Iterator[Event]:
    stage = "index"
    for line in lines:
        log.append(line)
        if turn := re.match(r"([\w-]+): (started|done|up to date)", line):
            stage = turn[1]
            yield stage, "started" if turn[2] == "started" else "finished"
            if stage == "recommend" and turn[2] != "started":
                yield "publish", "started"
        elif line.endswith(" left\n") and not line.startswith("Reading images"):
            yield stage, line.strip()
        elif line.startswith("Report:"):
            yield "exit", "started"


def draw(timeline: Timeline, stages: Sequence[str], seed: int) -> list[tuple[int, float]]:
    """A moment in each of `stages`, in order: an event's place, and a delay after it."""
    events, times, draws = list(timeline), list(timeline.values()), random.Random(seed)
    moments = []
    for stage in stages:
        at = draws.choice([at for at, event in enumerate(events) if event[0] == stage])
        moments.append((at, draws.random() * (times[at + 1] - times[at])))
    return sorted(moments)


def chain(
    arguments: Sequence[str], folder: Path, timeline: Timeline, moments: Sequence[tuple[int, float]]
) -> list[dict[str, Any]]:
    """Kill a run at each moment and then finish it. Returns what each kill cost."""
    seen, rows, events = set(), [], list(timeline)
    for at, delay in [*moments, (len(events), 0)]:
        parts = _index_parts(folder)
        made = attempt(arguments, folder, events[at:], delay)
        if rows:
            again = seen & made.events.keys()
            finished = {stage for stage, line in seen if line == "finished"}
            rows[-1] |= {
                "finished_epochs_repeated": sum(line.startswith(TRAINING) for _, line in again),
                "finished_parts_repeated": len(parts - _index_parts(folder)),
                "finished_stages_repeated": sum((s, "started") in made.events for s in finished),
            }
        seen |= made.events.keys()
        if made.killed:
            stage, line = list(made.events)[-1]
            left = _survivors(made.children)
            rows.append({"stage": stage, "after": line, "processes_left": left})
    return rows


def _index_parts(folder: Path) -> set[tuple[Path, int]]:
    """A part that is made again gets a new receipt."""
    return {(path, path.stat().st_mtime_ns) for path in folder.glob("home/indexes/*/*.json")}


def _survivors(children: Sequence[psutil.Process]) -> int:
    def running(child: psutil.Process) -> bool:
        with suppress(psutil.NoSuchProcess):
            return child.is_running() and child.status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + 30
    while (left := sum(map(running, children))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return left


def outputs(folder: Path) -> dict[str, str]:
    """The digest of each published file, but for the two that hold times."""
    files = {str(path.relative_to(folder / "out")): path for path in (folder / "out").rglob("*")}
    return {
        name: digest(path.read_bytes())
        for name, path in files.items()
        if path.is_file() and not name.startswith((".domainbridge", "run.json", "report.html"))
    }


def measure(
    arguments: Sequence[str], folder: Path, chains: Sequence[Sequence[str]]
) -> dict[str, Any]:
    """Each chain lists the stages to kill in, and starts from an empty home and output folder."""
    timeline = attempt(arguments, folder / "unbroken").events
    expected, results = outputs(folder / "unbroken"), []
    for seed, stages in enumerate(chains):
        kills = chain(arguments, folder / str(seed), timeline, draw(timeline, stages, seed))
        differing = {name for name, _ in expected.items() ^ outputs(folder / str(seed)).items()}
        results.append({"seed": seed, "files_that_differ": sorted(differing), "kills": kills})
        print(results[-1], flush=True)
    return {"files_compared": sorted(expected), "chains": results}


def arguments_for(folder: Path, settings: Mapping[str, Any]) -> list[str]:
    """For `folder/images` and `folder/pool`."""
    given = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
    classes = f"--classes={','.join(COLOURS)}"
    return [str(folder / "images"), classes, f"--pool={folder / 'pool'}", *given]


def _write_pool(folder: Path, shards: int = 10, rows: int = 150) -> None:
    folder.mkdir()
    draws = random.Random(0)
    for number in range(shards):
        with tarfile.open(folder / f"{number}.tar", "w") as shard:
            for row in range(number * rows, (number + 1) * rows):
                pattern = Image.frombytes("RGB", (4, 4), bytes(draws.choices([0, 255], k=48)))
                pattern.resize((40, 40), Image.Resampling.NEAREST).save(png := io.BytesIO(), "PNG")
                caption = f"{draws.choice(list(COLOURS))} {row}"
                for suffix, data in (("png", png.getvalue()), ("txt", caption.encode())):
                    member = tarfile.TarInfo(f"{row}.{suffix}")
                    member.size = len(data)
                    shard.addfile(member, io.BytesIO(data))


def main() -> None:
    stages = list(islice(cycle(STAGES), 20))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        tiny = write_tiny_models(folder)
        paint(folder / "images", per_class=64)
        _write_pool(folder / "pool")
        found = measure(arguments_for(folder, tiny | SETTINGS), folder, [stages[:10], stages[10:]])
    write_json(RESULTS / "kills.json", {"settings": SETTINGS} | found)


if __name__ == "__main__":
    main()
