"""The folder that `train-source` writes: it replaces only its own files, and never shows a mix."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..adapt.model_store import RECORD_FILE
from ..core.errors import UserError
from ..core.storage import read_json, write_json
from .files import Manifest, altered, manifest_of

FORMAT = 1
TRAINING_FILE = "training.json"


def check_folder(folder: Path) -> list[str]:
    """The files of the earlier model, if any. A folder with anything else is refused."""
    if folder.is_file():
        raise UserError(f"{folder} is not a folder: choose another --out.")
    written: Manifest = {}
    with suppress(FileNotFoundError, UserError, AttributeError):  # Another program's, or none.
        written = read_json(folder / TRAINING_FILE, FORMAT).get("written", {})
    for name in altered(folder, written):
        if not (written and name == TRAINING_FILE):
            raise UserError(
                f"train-source did not write {folder / name}: move it, or choose another --out."
            )
    return [name for name in manifest_of(folder) if name in written] if written else []


def replace_model(folder: Path, train: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    """Move what `train` writes into `folder`. Without its record, nothing loads it meanwhile."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as name:
        summary = train(scratch := Path(name))
        files = manifest_of(scratch)
        write_json(scratch / TRAINING_FILE, {"format": FORMAT, **summary, "written": files})
        for old in sorted(check_folder(folder), key=lambda one: one != RECORD_FILE):
            (folder / old).unlink(missing_ok=True)
        for new in [TRAINING_FILE, *sorted(files, key=lambda one: one == RECORD_FILE)]:
            (folder / new).parent.mkdir(exist_ok=True)
            (scratch / new).replace(folder / new)
    return summary
