"""An output folder: its versions, and swapping one in without losing a file of the user's.

DIR/student/ ...                    real files, sharing their bulk with the current version
DIR/.domainbridge/versions/N/       what each kept version published
DIR/.domainbridge/stages/           the stage store
DIR/.domainbridge/state.json        which version is current
"""

import logging
import os
import time
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..core.errors import UserError
from ..core.sources import RUN_STATE
from ..core.storage import read_json, write_json
from .files import Manifest, clone, discard, exchange, files_under, intact, matches, part_of
from .stages import STAGES
from .store import StageStore

log = logging.getLogger(__name__)

FORMAT = 1
ENTRIES = (
    *(name for stage in STAGES.values() for name in stage.outputs),
    "report.html",
    "run.json",
)
"""What a run may publish, in the order in which it does."""
SET_ASIDE = "set-aside"


@dataclass(frozen=True)
class Version:
    """One published result."""

    folder: Path

    @property
    def number(self) -> int:
        return int(self.folder.name)

    @cached_property
    def record(self) -> dict[str, Any]:
        """Its `run.json`."""
        return read_json(self.folder / "run.json", FORMAT)

    @cached_property
    def state(self) -> dict[str, Any]:
        """Its `files`, its `identity`, the `previous` version, and the `census` of its inputs."""
        return read_json(self.folder / "version.json", FORMAT)

    @property
    def files(self) -> Manifest:
        return self.state["files"]


class OutputFolder:
    """Every method that changes the folder is called with it `locked`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.hidden = path / RUN_STATE
        self.store = StageStore(self.hidden / "stages")

    def check(self) -> None:
        """Refuse a place that cannot be written, or where someone else's files have our names."""
        nearest = next(path for path in (self.path, *self.path.parents) if os.path.lexists(path))
        if not nearest.is_dir():
            raise UserError(f"{nearest} is not a folder: choose another output folder.")
        if not os.access(nearest, os.W_OK):
            raise UserError(f"{nearest} is not writable: choose another output folder.")
        known = self.versions()
        for entry in ENTRIES:
            ours = any(part_of(version.files, entry) for version in known)
            if not ours and any(files_under(self.path / entry)):
                raise UserError(
                    f"{self.path / entry} is in the way, and no run wrote it: move it, or choose "
                    "another output folder."
                )

    @contextmanager
    def locked(self) -> Generator[None]:
        self.hidden.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.hidden / "lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            log.warning("Another run is writing to %s: waiting for it to end.", self.path)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def versions(self) -> list[Version]:
        return [Version(folder) for folder in (self.hidden / "versions").glob("[0-9]*")]

    def current(self) -> Version | None:
        return self._version(self._state().get("current"))

    def was_rolled_back(self, identity: str) -> bool:
        return identity in self._state().get("rolled_back", [])

    def draft(self) -> tuple[Path, int]:
        """An empty folder to put the next version together in, and that version's number."""
        folder = self.hidden / "versions" / ".draft"
        discard(folder)
        folder.mkdir(parents=True)
        numbers = [self._state().get("latest", 0), *(kept.number for kept in self.versions())]
        return folder, max(numbers) + 1

    def publish(self, draft: Path, number: int, state: dict[str, Any]) -> Version:
        """Make a finished draft the current version."""
        before = self.current()
        state = state | {"format": FORMAT, "previous": before and before.number}
        write_json(draft / "version.json", state)
        version = Version(draft.rename(draft.with_name(str(number))))
        self._switch(version, before, {"latest": number})
        return version

    def rollback(self) -> Version:
        """Put the version before the current one back."""
        current = self.current()
        previous = current and self._version(current.state["previous"])
        if not current or not previous:
            raise UserError(f"{self.path} has no earlier version to go back to.")
        if not intact(previous.folder, previous.files):
            raise UserError(
                f"Version {previous.number} in {self.hidden} has been altered: run again."
            )
        rolled_back = [*self._state().get("rolled_back", [])[-20:], current.state["identity"]]
        self._switch(previous, current, {"rolled_back": rolled_back})
        return previous

    def prune(self, keep: int) -> None:
        """Delete all but the current version and its latest forerunners, and their stages."""
        kept, version = [], self.current()
        if any(one.number > self._state().get("latest", 0) for one in self.versions()):
            # A swap was cut short, and only its version can tell its files from the user's.
            if not version:
                return
            self.install(version)
        while version and len(kept) < keep:
            kept.append(version)
            version = self._version(version.state["previous"])
        self._sweep()
        for version in self.versions():
            if version not in kept:
                discard(version.folder)
        stages = [stage for version in kept for stage in version.record["stages"].values()]
        self.store.prune({stage.get("key") for stage in stages})

    def install(self, version: Version) -> None:
        """Make the folder show `version`. Each file or folder is replaced in one step."""
        self._sweep()
        known = self.versions()
        entries = [entry for entry in ENTRIES if not self._shows(version, entry, known)]
        building, swap = self.hidden / "building", self.hidden / "swap"
        discard(building)
        (building / "old").mkdir(parents=True)
        for entry in entries:
            clone(version.folder, part_of(version.files, entry), building / "new")
        building.rename(swap)
        for entry in entries:
            shown, new = self.path / entry, swap / "new" / entry
            if exchange(new, shown):
                continue
            if os.path.lexists(shown):
                shown.rename(swap / "old" / entry)
            if new.exists():
                new.rename(shown)
        self._sweep()

    def _switch(self, version: Version, before: Version | None, state: dict[str, Any]) -> None:
        try:
            self.install(version)
            state = self._state() | state | {"format": FORMAT, "current": version.number}
            write_json(self.hidden / "state.json", state)
        except BaseException:
            if before:
                self.install(before)
            raise

    def _shows(self, version: Version, entry: str, known: list[Version]) -> bool:
        wanted = part_of(version.files, entry)
        extra = (file for file in files_under(self.path / entry) if self._name(file) not in wanted)
        return intact(self.path, wanted) and not any(
            _wrote(known, file, self._name(file)) for file in extra
        )

    def _sweep(self) -> None:
        """Delete what was swapped out, except for the files that no run wrote."""
        swap, known = self.hidden / "swap", self.versions()
        aside = self.path / SET_ASIDE / time.strftime("%Y-%m-%d-%H%M%S")
        for side in (swap / "new", swap / "old"):
            for file in list(files_under(side)):
                name = file.relative_to(side).as_posix()
                if not _wrote(known, file, name):
                    self._rescue(file, name, aside)
        discard(swap)

    def _rescue(self, file: Path, name: str, aside: Path) -> None:
        """Put a user's file back where it was or, if that place is taken or gone, set it aside."""
        place, (entry, slash, _) = self.path / name, name.partition("/")
        if not (slash and (self.path / entry).is_dir()) or os.path.lexists(place):
            while os.path.lexists(aside / name):
                aside = aside.with_name(f"{aside.name}+")
            log.warning("%s is not as a run wrote it: it is kept as %s.", place, aside / name)
            place = aside / name
        place.parent.mkdir(parents=True, exist_ok=True)
        file.rename(place)

    def _name(self, file: Path) -> str:
        return file.relative_to(self.path).as_posix()

    def _state(self) -> dict[str, Any]:
        path = self.hidden / "state.json"
        return read_json(path, FORMAT) if path.exists() else {}

    def _version(self, number: int | None) -> Version | None:
        folder = self.hidden / "versions" / str(number)
        return Version(folder) if folder.is_dir() else None


def _wrote(versions: list[Version], file: Path, name: str) -> bool:
    return any(name in known.files and matches(file, known.files[name]) for known in versions)
