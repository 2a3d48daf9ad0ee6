"""Time whole commands, and watch their memory."""

import os
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

RESULTS = Path(__file__).parent / "results"
COMMAND = Path(sys.executable).with_name("domainbridge")


def watched(
    command: Sequence[object], environment: Mapping[str, str] | None = None
) -> tuple[dict, str]:
    """A command's seconds and peak resident memory, summed over its processes; and its output."""
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(
            list(map(str, command)), env={**os.environ, **(environment or {})}, stdout=output
        )
        while process.poll() is None:
            with suppress(psutil.Error):
                family = (process, *process.children(recursive=True))
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.1)
        seconds = time.perf_counter() - started
        if process.returncode:
            raise SystemExit(f"{command} failed.")
        output.seek(0)
        return {"seconds": round(seconds, 1), "peak GB": round(peak / 1e9, 2)}, output.read()
