"""Model folders: saving and loading classifiers.

A folder holds `classifier.json` and safetensors, so loading one runs no code. Torch and the model
libraries take seconds to import, so each function imports only what it needs.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict
from hashlib import file_digest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from ..core.errors import UserError
from ..core.settings import Settings
from ..core.storage import key_of, read_json, write_json

if TYPE_CHECKING:
    from torch import nn

    from ..core.backbone import Backbone
    from .classifier import Classifier

FORMAT = 1
RECORD_FILE = "classifier.json"
HEAD_FILE = "head/linear.safetensors"
"""In a folder of its own, where neither timm nor open_clip can take it for their weights."""


def save_classifier(classifier: Classifier, folder: Path) -> None:
    """Write a model folder. Of a CLIP, only the head: merged weights are fine-tuning's to write."""
    from ..core.network import Network
    from .model_store_networks import save_network, write_tensors

    backbone = classifier.backbone
    write_tensors(classifier.head.state_dict(), folder / HEAD_FILE)
    is_network = isinstance(backbone, Network)
    built = save_network(classifier, folder) if is_network else _describe_clip(backbone, folder)
    record = {
        "format": FORMAT,
        "labels": classifier.labels,
        "preprocess": asdict(backbone.preprocess),
        "depth": backbone.depth,
    }
    write_json(folder / RECORD_FILE, record | built)


def load_classifier(
    folder: Path, settings: Settings, training: bool = False, module: nn.Module | None = None
) -> Classifier:
    """Load a model folder, on `settings.device` and in `settings.precision`.

    The model is cut where it was when saved, so it finds the features that training cached; with
    `training`, a network is cut at `student.depth`. `module` is an instance of your own network,
    for a model that was built on one.
    """
    from .classifier import Classifier, linear_head
    from .model_store_networks import load_network, read_tensors

    record = read_record(folder)
    head = linear_head(**read_tensors(folder / HEAD_FILE))
    if record["kind"] == "clip":
        backbone = _load_clip(folder, record, settings)
    else:
        backbone = load_network(folder, record, settings, training, module)
    return Classifier(backbone, head, record["labels"])


def is_model_folder(folder: Path) -> bool:
    return (folder / RECORD_FILE).is_file()


def read_record(folder: Path) -> dict[str, Any]:
    """A model's `kind`, `labels`, `preprocess` and `depth`, without loading it."""
    if not is_model_folder(folder):
        raise UserError(f"{folder} is not a model folder: it has no {RECORD_FILE}.")
    return read_json(folder / RECORD_FILE, FORMAT)


def model_fingerprint(folder: Path) -> str:
    """Changes when the model does, and not when its folder is moved."""
    read_record(folder)
    files = [folder / RECORD_FILE, *folder.glob(HEAD_FILE), *folder.glob("open_clip_config.json")]
    return files_key([*files, *sorted(folder.glob("*.safetensors"))])


def files_key(files: Iterable[Path]) -> str:
    """A digest of the contents of `files`, in their order."""
    digests = []
    for path in files:
        with path.open("rb") as file:
            digests.append(file_digest(file, xxhash.xxh3_128).hexdigest())  # pyright: ignore[reportArgumentType]
    return key_of(digests)


def _describe_clip(clip: Any, folder: Path) -> dict[str, Any]:
    from ..core.clip_weights import CONFIG_FILE

    is_merged = (folder / CONFIG_FILE).exists()
    return {"kind": "clip", "origin": None if is_merged else clip.weights.origin}


def _load_clip(folder: Path, record: dict[str, Any], settings: Settings) -> Backbone:
    from ..core.clip import Clip
    from ..core.clip_weights import CONFIG_FILE, find_weights
    from ..core.compute import Compute

    origin = None if (folder / CONFIG_FILE).exists() else record["origin"]
    weights = find_weights(*origin or (f"local-dir:{folder}", ""))
    return Clip(weights, Compute.choose(settings), record["depth"])
