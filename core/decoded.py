"""Decoded copies of large files, since a phone photo takes longer to decode than to embed."""

import shutil
import tempfile
import threading
import weakref
from contextlib import suppress
from functools import cached_property
from typing import IO

from PIL import Image

from .storage import home

LARGE_FILE = 200_000
"""Smaller files decode quickly enough."""
MAX_BYTES = 8 * 10**9
MAX_DISK_SHARE = 0.1
"""Of the space that is free."""


class Decoded:
    """RGB images by digest, in a file without a name: no copy of a photo outlives the process."""

    def __init__(self) -> None:
        self._places: dict[str, tuple[int, tuple[int, int]]] = {}
        self._end, self._lock = 0, threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Decoded, ()

    def get(self, digest: str) -> Image.Image | None:
        with self._lock:
            if digest not in self._places:
                return None
            start, (width, height) = self._places[digest]
            self._file.seek(start)
            pixels = self._file.read(3 * width * height)
        return Image.frombytes("RGB", (width, height), pixels)

    def offer(self, digest: str, image: Image.Image, file_size: int) -> None:
        """Keep `image` if that saves time and there is room."""
        if file_size < LARGE_FILE:
            return
        pixels = image.tobytes()
        with self._lock, suppress(OSError):
            if self._end + len(pixels) <= self._room:
                self._file.seek(self._end)
                if self._file.write(pixels) == len(pixels):
                    self._places[digest] = self._end, image.size
                    self._end += len(pixels)

    @cached_property
    def _room(self) -> float:
        return min(MAX_BYTES, MAX_DISK_SHARE * shutil.disk_usage(home()).free)

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(buffering=0, dir=home())  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file
