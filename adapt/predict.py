"""Label any number of images with any model, a batch at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..core.classes import UNKNOWN, Classes
from ..core.errors import UnreadableImage, UserError
from ..core.images import Preprocess
from ..core.progress import track
from ..core.scan import no_images_error, reason_to_skip
from ..core.settings import Settings
from ..core.sources import ImageFile, Images, list_images
from ..core.storage import read_json
from .importing import import_source_model
from .importing_classes import match_outputs
from .model_store import is_model_folder, load_classifier
from .predictions import Prediction, is_of_a_run, is_predictions_file, write_predictions

if TYPE_CHECKING:
    from torch import nn

    from .classifier import Classifier

ZERO_SHOT = "zero-shot"


@dataclass
class Predicted:
    """How many images were labelled, and each `skipped` name with its reason."""

    count: int = 0
    skipped: dict[str, str] = field(default_factory=dict)


def predict(
    model: str | Path | nn.Module,
    images: Images,
    out: Path,
    settings: Settings,
    classes: Classes | None = None,
    module: nn.Module | None = None,
) -> Predicted:
    """Write a row to `out` for each readable image. See `open_model` for what `model` may be."""
    if is_of_a_run(out):
        raise UserError(f"{out} is a run's own record of its images: choose another --out.")
    if out.exists() and not (out.is_file() and is_predictions_file(out)):
        raise UserError(f"{out} exists and is not a predictions file: choose another --out.")
    total = sum(1 for _ in list_images(images))
    if not total:
        raise no_images_error(images, {})
    classifier, outcome = open_model(model, settings, classes, module), Predicted()

    def rows() -> Iterator[Prediction]:
        yield from _label(classifier, track(list_images(images), "Predicting", total), outcome)
        if not outcome.count:
            raise no_images_error(images, outcome.skipped)

    write_predictions(out, rows())
    return outcome


def open_model(
    model: str | Path | nn.Module,
    settings: Settings,
    classes: Classes | None = None,
    module: nn.Module | None = None,
) -> Classifier:
    """Load a run's recommended model, a model folder, a source model, or "zero-shot" CLIP.

    `module` is an instance of your own network, for a model that was built on one.
    """
    if model == ZERO_SHOT:
        if classes is None:
            raise UserError("Zero-shot CLIP has no classes of its own: give them with --classes.")
        from .starts import zero_shot

        return zero_shot(classes.labels, classes.phrases, settings)
    folder = _own_folder(Path(model)) if isinstance(model, str | Path) else None
    if folder is None:
        return load_classifier(import_source_model(model, classes, settings)[0], settings)
    classifier = load_classifier(folder, settings, module=module)
    if classes is not None:
        classifier.labels = _respelt(classifier.labels, classes)
    return classifier


def _own_folder(path: Path) -> Path | None:
    if is_model_folder(path) or not (path / "run.json").is_file():
        return path.resolve() if is_model_folder(path) else None
    recommended = read_json(path / "run.json").get("recommended")
    if not recommended:
        raise UserError(f"The run in {path} has no model yet: finish it with `domainbridge run`.")
    return (path / recommended).resolve()


def _respelt(labels: tuple[str, ...], classes: Classes) -> tuple[str, ...]:
    names = [label for label in labels if label != UNKNOWN or UNKNOWN in classes.labels]
    spelt = {names[at]: label for label, at in match_outputs(names, len(names), classes).items()}
    return tuple(spelt.get(label, label) for label in labels)


def _label(
    classifier: Classifier, files: Iterable[ImageFile], outcome: Predicted
) -> Iterator[Prediction]:
    backbone = classifier.backbone
    size = backbone.compute.batch_size
    readable = _read_ahead(files, backbone.preprocess, 4 * size, outcome.skipped)
    while batch := list(islice(readable, size)):
        names, crops = zip(*batch, strict=True)
        decisions = classifier.decide(backbone.embed(crops))
        outcome.count += len(batch)
        yield from (Prediction(name, *one) for name, one in zip(names, decisions, strict=True))


def _read_ahead(
    files: Iterable[ImageFile], preprocess: Preprocess, ahead: int, skipped: dict[str, str]
) -> Iterator[tuple[str, np.ndarray]]:
    """Each readable file's name and crop, in order, decoded in threads `ahead` files early."""
    import torch

    pending: deque[tuple[str, Future[np.ndarray]]] = deque()
    waiting = iter(files)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        while True:
            for file in islice(waiting, ahead - len(pending)):
                pending.append((file.name, pool.submit(lambda f: preprocess.read(f.read()), file)))
            if not pending:
                return
            name, crop = pending.popleft()
            try:
                yield name, crop.result()
            except (UnreadableImage, OSError) as error:
                skipped[name] = reason_to_skip(error)
