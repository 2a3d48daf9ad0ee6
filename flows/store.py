"""The stage store: each stage's output under the key of everything that made it."""

import time
import zipfile
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import UserError
from ..core.storage import CHECKPOINT, read_json, write_json
from .files import Manifest, discard, intact, manifest_of

FORMAT = 1
FINISHED = ".finished.json"
"""Written last and in one step. A folder without it is work to resume."""


@dataclass(frozen=True)
class Made:
    """A stage's finished output. `seconds` is how long it took when it was computed."""

    folder: Path
    key: str
    files: Manifest
    seconds: float
    reused: bool

    @property
    def summary(self) -> dict[str, Any]:
        return read_json(self.folder / "summary.json")


class StageStore:
    """Whoever calls `make`, `forget` or `prune` holds the output folder's lock."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def find(self, stage: str, key: str) -> Made | None:
        """The finished output, unless it is missing or has been altered since."""
        folder = self.folder / stage / key
        with suppress(FileNotFoundError, UserError):
            record = read_json(folder / FINISHED, FORMAT)
            if intact(folder, record["files"]):
                return Made(folder, key, record["files"], record["seconds"], reused=True)
        return None

    def make(self, stage: str, key: str, work: Callable[[Path], object]) -> Made:
        """Run `work` in the folder that an interrupted attempt left, or else in an empty one."""
        folder = self.folder / stage / key
        if (folder / FINISHED).exists():
            discard(folder)
        folder.mkdir(parents=True, exist_ok=True)
        _clear_wreckage(folder)
        started = time.perf_counter()
        work(folder)
        files, seconds = manifest_of(folder), round(time.perf_counter() - started, 2)
        files.pop(CHECKPOINT, None)
        write_json(folder / FINISHED, {"format": FORMAT, "seconds": seconds, "files": files})
        # Only after `FINISHED` is there, so that no kill costs all the epochs.
        (folder / CHECKPOINT).unlink(missing_ok=True)
        return Made(folder, key, files, seconds, reused=False)

    def forget(self, stage: str, key: str) -> None:
        discard(self.folder / stage / key)

    def prune(self, keys: Collection[str]) -> None:
        """Keep `keys` and each stage's latest attempt, which a failed run may come back for."""
        for stage in filter(Path.is_dir, self.folder.glob("*")):
            attempts = sorted(stage.glob("[!.]*"), key=lambda folder: folder.stat().st_mtime_ns)
            for folder in attempts[:-1]:
                if folder.name not in keys:
                    discard(folder)


def _clear_wreckage(folder: Path) -> None:
    """Delete temporary files, which would be published, and a checkpoint that fails its CRCs."""
    for half_written in filter(Path.is_file, list(folder.rglob(".*"))):
        half_written.unlink()
    with suppress(Exception), zipfile.ZipFile(folder / CHECKPOINT) as checkpoint:
        if checkpoint.testzip() is None:
            return
    (folder / CHECKPOINT).unlink(missing_ok=True)
