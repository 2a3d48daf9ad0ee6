"""Test-time adaptation: predict a stream of batches, each in the light of those before it."""

import json
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path

import torch
from PIL import Image, ImageOps
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from ..core.backbone import Backbone
from ..core.classes import UNKNOWN, Classes
from ..core.clip import load_clip
from ..core.errors import UnreadableImage, UserError
from ..core.images import decode, to_rgb
from ..core.settings import Settings
from ..core.storage import key_of, replacing
from .consensus import Evidence, find_consensus
from .foreign import merge_foreign
from .model_store import load_classifier, model_fingerprint
from .starts import blank_student, graph_backbone

FORMAT = 1
Input = Image.Image | bytes | str | Path


class StreamAdapter:
    """Refines each batch's labels together with the last `memory` images.

    No weights change, so a stream that drifts or goes wrong is forgotten after `memory` images, and
    neither time nor space grows with its length.
    """

    def __init__(
        self,
        classes: Classes,
        settings: Settings,
        source_models: Sequence[Path] = (),
        memory: int = 2000,
    ) -> None:
        if memory < 1:
            raise UserError(f"memory cannot be {memory}: give a number of images.")
        self.classes, self.settings, self.memory = classes, settings, memory
        self._clip = load_clip(settings)
        self._sources = {
            f"{n:03}": load_classifier(path, settings) for n, path in enumerate(source_models)
        }
        self._views: dict[str, Backbone] = {"clip": self._clip}
        self._views |= {f"student/{name}": model.backbone for name, model in self._sources.items()}
        if not source_models:
            self._views["student"] = blank_student(classes.labels, settings).backbone
        if settings.refine.backbone != "none":
            self._views["extra"] = graph_backbone(settings)
        encoders = {
            name: [view.trunk_key(), view.tail_key(), astuple(view.preprocess)]
            for name, view in self._views.items()
        }
        self._models = key_of(encoders, list(map(model_fingerprint, source_models)))
        self._seen: Evidence = {}

    def predict(self, batch: Sequence[Input]) -> list[tuple[str, float]]:
        """A label and a confidence for each image, given as a PIL image, bytes or a path."""
        if not batch:
            return []
        fresh = self._embed(batch)
        for name, model in self._sources.items():
            fresh[f"source/{name}"] = model.logits(fresh[f"student/{name}"])
        evidence = {
            name: torch.cat([self._seen.get(name, rows[:0]), rows]) for name, rows in fresh.items()
        }
        beliefs = find_consensus(evidence, self._clip, self.classes, self.settings).beliefs
        self._seen = {name: rows[-self.memory :] for name, rows in evidence.items()}
        best = merge_foreign(beliefs[-len(batch) :].log(), len(self.classes)).softmax(1).max(1)
        labels = (*self.classes.labels, UNKNOWN)
        return [
            (labels[place], value.item())
            for place, value in zip(best.indices, best.values, strict=True)
        ]

    def save(self, path: str | Path) -> None:
        """Write what has been learnt to one file."""
        with replacing(Path(path)) as temporary:
            save_file(self._seen, temporary, {"format": json.dumps(FORMAT), "models": self._models})

    def resume(self, path: str | Path) -> None:
        """Go on from a file that an adapter with the same models saved."""
        if not Path(path).is_file():
            raise UserError(f"{path} does not exist: give a file that `save` wrote.")
        with safe_open(path, "pt") as file:
            record = file.metadata() or {}
        if int(record.get("format", 0)) > FORMAT:
            raise UserError(f"{path} was written by a newer domainbridge: upgrade to read it.")
        if record.get("models") != self._models:
            raise UserError(
                f"{path} was saved with other models: pass the same ones, or start anew."
            )
        self._seen = {name: rows.clone() for name, rows in load_file(path).items()}

    def _embed(self, batch: Sequence[Input]) -> Evidence:
        crops = [
            [view.preprocess.crop(image) for view in self._views.values()]
            for image in map(_open, batch)
        ]
        views = zip(self._views.items(), zip(*crops, strict=True), strict=True)
        return {name: view.embed(pixels) for (name, view), pixels in views}


def _open(item: Input) -> Image.Image:
    if isinstance(item, Image.Image):
        return to_rgb(ImageOps.exif_transpose(item))
    try:
        return decode(item if isinstance(item, bytes) else Path(item).read_bytes())
    except (UnreadableImage, OSError) as error:
        name = "An image in the batch" if isinstance(item, bytes) else item
        raise UserError(f"{name} cannot be read ({error}): leave it out.") from error
