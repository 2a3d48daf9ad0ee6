"""What became of each URL: its image or the cause of its failure, one small file each."""

import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import UserError
from ..core.settings.pool import DownloadSettings
from ..core.storage import home, key_of, read_json, replacing, write_json

FORMAT = 1
PASSING = frozenset(["timeout", "no connection", "unknown host", "server error", "bad certificate"])
"""Causes that may pass. Such a URL is tried again after `FIRST_WAIT`, then ever more rarely."""
FIRST_WAIT = 3600
OUTAGE_LINKS = 200
"""When this many new links in a row fail in ways that may pass, the fault is not theirs."""
OUTAGE_STATUS = 75
DECIDED_BY = {
    "private address": "allow_hosts",
    "too large": "max_mb",
    "too many pixels": "max_megapixels",
    "timeout": "timeout",
}
"""Causes that hold only until a setting changes."""


@dataclass(frozen=True)
class Memory:
    """Files are replaced whole and never locked, so runs and machines can share them."""

    folder: Path
    limits: DownloadSettings

    @classmethod
    def at_home(cls, limits: DownloadSettings) -> "Memory":
        return cls(home() / "downloads" / f"v{FORMAT}", limits)

    def image(self, url: str) -> Path:
        name = key_of(url)
        return self.folder / name[:2] / f"{name}.jpg"

    def cause(self, url: str) -> str | None:
        return self._failure(url).get("cause")

    def is_due(self, url: str) -> bool:
        """Whether `url` is worth a request."""
        if self._has_image(url):
            return False
        if not (failure := self._failure(url)):
            return True
        waited = time.time() - failure["time"] >= FIRST_WAIT * 4 ** (failure["tries"] - 1)
        cause = failure["cause"]
        return (cause in PASSING and waited) or failure["limit"] != self._limit(cause)

    def keep(self, url: str, jpeg: bytes) -> None:
        with replacing(self.image(url)) as temporary:
            temporary.write_bytes(jpeg)
        self._note(url).unlink(missing_ok=True)

    def fail(self, url: str, cause: str) -> int:
        """Note the failure, and return how many `url` has had."""
        tries = self._failure(url).get("tries", 0) + 1
        failure = {"cause": cause, "time": time.time(), "tries": tries, "limit": self._limit(cause)}
        write_json(self._note(url), failure)
        return tries

    def forget_failure(self, url: str) -> None:
        self._note(url).unlink(missing_ok=True)

    def prune(self, in_use: Collection[Path]) -> None:
        """Delete the oldest files beyond `download.cache_gb`."""
        entries = []
        for path in self.folder.glob("*/*"):
            with suppress(FileNotFoundError):
                entries.append((path.stat(), path))
        excess = sum(stat.st_size for stat, _ in entries) - self.limits.cache_gb * 1e9
        for stat, path in sorted(entries, key=lambda entry: entry[0].st_mtime):
            if excess > 0 and path not in in_use:
                path.unlink(missing_ok=True)
                excess -= stat.st_size

    def _has_image(self, url: str) -> bool:
        """A file that has lost its end is fetched again."""
        with suppress(OSError), self.image(url).open("rb") as file:
            file.seek(-2, 2)
            return file.read() == b"\xff\xd9"
        return False

    def _note(self, url: str) -> Path:
        return self.image(url).with_suffix(".json")

    def _failure(self, url: str) -> dict[str, Any]:
        with suppress(FileNotFoundError, UserError):
            return read_json(self._note(url))
        return {}

    def _limit(self, cause: str) -> str | None:
        return key_of(getattr(self.limits, DECIDED_BY[cause])) if cause in DECIDED_BY else None
