"""Read arrays of embeddings in blocks or by row, never whole."""

import os
import sys
import zipfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ..core.errors import UserError
from .files import is_remote, reading

BLOCK_ROWS = 8192


@dataclass(frozen=True)
class Vectors:
    """An .npy file, or the array `member` of an .npz; local or remote."""

    place: str
    member: str | None = None

    @property
    def at_hand(self) -> bool:
        """Whether single rows are cheap to read."""
        return not (self.member or is_remote(self.place))

    def shape(self) -> tuple[int, int]:
        with self.open() as array:
            return array.rows, array.width

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each block's first row, and its unit vectors."""
        with self.open() as array:
            for start in range(0, array.rows, BLOCK_ROWS):
                yield start, array.read(start, start + BLOCK_ROWS)

    def take(self, rows: np.ndarray) -> np.ndarray:
        """The unit vectors of scattered `rows`. The array must be `at_hand`."""
        array = np.load(self.place, mmap_mode="r")
        _prefetch(self.place, array.offset + rows * array.strides[0], array.strides[0])
        return unit(np.asarray(array[rows]))

    def copy_to(self, path: Path) -> None:
        with path.open("wb") as file:
            write_header(file, *self.shape())
            for _, block in self.blocks():
                file.write(block.astype(np.float16).data)

    @contextmanager
    def open(self) -> Generator["OpenVectors"]:
        try:
            with ExitStack() as stack:
                file = stack.enter_context(reading(self.place))
                if self.member:
                    file = stack.enter_context(zipfile.ZipFile(file).open(f"{self.member}.npy"))
                yield OpenVectors(file)
        except (ValueError, zipfile.BadZipFile) as error:
            raise UserError(f"{self.place} is damaged ({error}): fetch it again.") from error


class OpenVectors:
    def __init__(self, file: IO[bytes]) -> None:
        first = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        shape, by_column, self._dtype = read_header(file)
        if len(shape) != 2 or by_column or self._dtype.kind != "f":
            raise ValueError("it is not a row-major matrix of floats")
        self.rows, self.width = shape
        self._file, self._origin = file, file.tell()

    def read(self, start: int, stop: int) -> np.ndarray:
        count, size = min(stop, self.rows) - start, self.width * self._dtype.itemsize
        self._file.seek(self._origin + start * size)
        data = self._file.read(count * size)
        if len(data) != count * size:
            raise ValueError("it ends early")
        return unit(np.frombuffer(data, self._dtype).reshape(count, self.width))


def _prefetch(place: str, starts: np.ndarray, size: int) -> None:
    """Ask for all rows at once: page faults would wait for each, and read hundreds around it."""
    if sys.platform == "linux":
        with reading(place) as file:
            for start in starts.tolist():
                os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_WILLNEED)


def unit(vectors: np.ndarray) -> np.ndarray:
    """Float32 rows of length one. A row of zeros or with a NaN becomes zeros."""
    vectors = vectors.astype(np.float32)
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    broken = ~np.isfinite(lengths) | (lengths == 0)
    vectors[broken], lengths[broken] = 0, 1
    vectors /= lengths[:, None]
    return vectors


def write_header(file: IO[bytes], rows: int, width: int) -> None:
    """Begin an .npy file of float16."""
    npy.write_array_header_1_0(
        file, {"descr": "<f2", "fortran_order": False, "shape": (rows, width)}
    )
