"""Where things are kept, how they are keyed, and how they are written without tearing."""

import json
import os
import uuid
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs
import xxhash

from .errors import UserError

CHECKPOINT = "checkpoint.pt"
"""Training writes it in its stage's folder, and the stage store deletes it once that is done."""


def home() -> Path:
    """The folder of indexes, caches and the embedded Prefect's state."""
    chosen = os.environ.get("DOMAINBRIDGE_HOME") or platformdirs.user_data_dir("domainbridge")
    return Path(chosen).expanduser().absolute()


def digest(data: bytes) -> str:
    """The name of some content."""
    return xxhash.xxh3_128_hexdigest(data)


def key_of(*parts: object) -> str:
    """A stable key for values that JSON can hold."""
    return digest(json.dumps(parts, sort_keys=True).encode())


@contextmanager
def replacing(path: Path) -> Generator[Path]:
    """Yield a temporary path that replaces `path` only if the block finishes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def read_json(path: Path, format_version: int | None = None) -> dict[str, Any]:
    """Read a stored record, refusing one whose `format` is newer than `format_version`."""
    try:
        record = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}): restore it or make it again.") from error
    if format_version is not None and record.get("format", 0) > format_version:
        raise UserError(f"{path} was written by a newer domainbridge: upgrade to read it.")
    return record
