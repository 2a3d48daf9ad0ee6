"""Disposable arrays on disk: an entry that is missing or damaged is simply not found."""

import io
import os
import zlib

import numpy as np
import torch
from torch import Tensor

from .storage import home, replacing


class Shelf:
    """One checksummed array per key, dated by its last use."""

    def __init__(self, name: str) -> None:
        self.folder = home() / "cache" / "features" / name

    def has(self, key: str) -> bool:
        return (self.folder / key).exists()

    def get(self, key: str) -> Tensor | None:
        path = self.folder / key
        try:
            data = path.read_bytes()
            os.utime(path)
        except OSError:
            return None
        if len(data) <= 4 or zlib.crc32(data[4:]).to_bytes(4) != data[:4]:
            return None
        return torch.from_numpy(np.load(io.BytesIO(data[4:])))

    def put(self, key: str, row: Tensor) -> None:
        buffer = io.BytesIO()
        np.save(buffer, row.numpy())
        with replacing(self.folder / key) as temporary:
            temporary.write_bytes(zlib.crc32(buffer.getbuffer()).to_bytes(4) + buffer.getvalue())
