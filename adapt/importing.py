"""Bring a user's classifier into our own folder format, once per content.

Nothing here imports torch until a model has to be converted.
"""

from __future__ import annotations

import logging
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from ..core.classes import Classes
from ..core.errors import UserError
from ..core.settings import Settings
from ..core.storage import home, key_of
from .model_store import FORMAT, files_key, is_model_folder, model_fingerprint, read_record

if TYPE_CHECKING:
    from torch import nn

log = logging.getLogger(__name__)

SHOT_FILES = ("source_F.pt", "source_B.pt", "source_C.pt")
SEAL_FILE = "fingerprint"
CHECKPOINT_SUFFIXES = (".pt", ".pth", ".tar", ".bin", ".ckpt", ".safetensors")


def import_source_models(
    given: Sequence[str | Path | nn.Module], classes: Classes | None, settings: Settings
) -> tuple[tuple[Path, ...], Classes]:
    """Each model's folder, and the classes: the first model's if none were named."""
    folders = []
    for model in given:
        folder, classes = import_source_model(model, classes, settings)
        folders.append(folder)
    if classes is None:
        raise UserError("No classes were named: give them, or a source model that has them.")
    return tuple(folders), classes


def import_source_model(
    given: str | Path | nn.Module, classes: Classes | None, settings: Settings
) -> tuple[Path, Classes]:
    """A model folder whose outputs are in the order of `classes`, or of the model's own names."""
    if isinstance(given, str | Path):
        name, place = str(given), _locate(given)
        reading = settings.student.model_dump(exclude={"depth"})
        key = key_of(FORMAT, _content_key(place), classes and classes.labels, reading)
        folder = _shelf() / key
        if not _is_intact(folder):
            _convert(place, classes, settings, key)
    else:
        name, folder = type(given).__name__, _convert(given, classes, settings, None)
    record = read_record(folder)
    used = ", ".join(f"{key} {value}" for key, value in record["preprocess"].items())
    log.info("Preprocessing for %s: %s.", name, used)
    return folder, classes or Classes.from_labels(record["labels"])


def _shelf() -> Path:
    return home() / "cache" / "models"


def _is_intact(folder: Path) -> bool:
    try:
        return (folder / SEAL_FILE).read_bytes() == model_fingerprint(folder).encode()
    except (OSError, UserError):
        return False


def _convert(
    source: Path | nn.Module, classes: Classes | None, settings: Settings, key: str | None
) -> Path:
    from .importing_formats import read_source
    from .model_store import save_classifier

    classifier = read_source(source, classes, settings)
    _shelf().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=_shelf(), prefix=".") as scratch:
        written = Path(scratch) / "model"
        save_classifier(classifier, written)
        (written / SEAL_FILE).write_text(seal := model_fingerprint(written))
        folder = _shelf() / (key or seal)
        with FileLock(_shelf() / ".lock"):
            if not _is_intact(folder):
                shutil.rmtree(folder, ignore_errors=True)
                written.rename(folder)
    return folder


def _locate(given: str | Path) -> Path:
    """The checkpoint file or the folder that `given` names, downloaded if it is a hub name."""
    path = Path(str(given).removeprefix("local-dir:")).expanduser()
    if path.name in SHOT_FILES and path.exists():
        return path.parent
    if is_model_folder(path / "student"):
        return path / "student"
    if path.exists():
        return path
    repository = str(given).removeprefix("hf-hub:")
    is_local = path.parent.is_dir() or path.suffix in CHECKPOINT_SUFFIXES
    if is_local or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository):
        raise UserError(
            f"There is no model {given}: give a model folder, a checkpoint file or a Hugging Face "
            "name."
        )
    return _download(repository)


def _download(repository: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HfHubHTTPError

    try:
        for weights in ("*.safetensors", "pytorch_model*.bin"):
            folder = Path(snapshot_download(repository, allow_patterns=["*.json", weights]))
            if any(folder.glob(weights)):
                return folder
    except (OSError, ValueError, HfHubHTTPError) as error:
        raise UserError(
            f"{repository} is not a path here, and Hugging Face did not give it "
            f"({str(error).strip().splitlines()[0]}): check the name and the network."
        ) from error
    raise UserError(f"{repository} holds no PyTorch weights: name an image classifier.")


def _content_key(place: Path) -> str:
    if place.is_file():
        return files_key([place])
    if is_model_folder(place):
        return model_fingerprint(place)
    if any((place / name).exists() for name in SHOT_FILES):
        if missing := [name for name in SHOT_FILES if not (place / name).is_file()]:
            raise UserError(f"{place} lacks {missing[0]}: a SHOT model needs all three files.")
        return files_key(place / name for name in SHOT_FILES)
    if not (place / "config.json").is_file():
        raise UserError(
            f"{place} is not a model folder: it has no classifier.json, config.json or "
            "source_F.pt. For a checkpoint, name the file itself."
        )
    wanted = (".json", ".safetensors", ".bin", ".pth")
    return files_key(sorted(path for path in place.iterdir() if path.suffix in wanted))
