"""Using, scoring and making models. None of these starts Prefect."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .arguments import (
    ClassesArgument,
    ImagesArgument,
    PathArgument,
    SettingsArgument,
    as_classes,
    as_images,
    as_path,
    as_settings,
)

if TYPE_CHECKING:
    from ..adapt.evaluate import Evaluation
    from ..adapt.online import StreamAdapter
    from ..adapt.predict import Predicted


def predict(
    model: Any,
    images: ImagesArgument,
    out: PathArgument,
    *,
    classes: ClassesArgument = None,
    settings: SettingsArgument = None,
    module: Any = None,
) -> Predicted:
    """Write `path,label,confidence` for each readable image to the CSV file `out`.

    `model` is a run's folder (its recommended model), a model folder, any source model, or
    "zero-shot" with `classes`. A model that was built on your own `torch.nn.Module` needs an
    instance of it as `module`.
    """
    named, settings = as_classes(classes), as_settings(settings)
    from ..adapt.predict import predict

    return predict(model, as_images(images), as_path(out), settings, named, module)


def stream(
    classes: ClassesArgument = None,
    *,
    source_models: Sequence[Any] = (),
    settings: SettingsArgument = None,
    memory: int = 2000,
) -> StreamAdapter:
    """An object that predicts batches as they come, adapting to the last `memory` images.

    It has `predict(batch)`, `save(path)` and `resume(path)`.
    """
    named, settings = as_classes(classes), as_settings(settings)
    from ..adapt.importing import import_source_models
    from ..adapt.online import StreamAdapter

    folders, named = import_source_models(source_models, named, settings)
    return StreamAdapter(named, settings, folders, memory)


def evaluate(
    predictions: PathArgument,
    labelled: PathArgument,
    against: PathArgument | None = None,
    source: tuple[PathArgument, PathArgument] | None = None,
) -> Evaluation:
    """Score a predictions file by a folder per class or a list of labels.

    With `against`, an older predictions file, the two are also compared image by image. With
    `source`, the model's predictions and the labels on its source domain, the harmonic mean of the
    two accuracies is given too.
    """
    from ..adapt.evaluate import evaluate

    older = None if against is None else as_path(against)
    home = source and (as_path(source[0]), as_path(source[1]))
    return evaluate(as_path(predictions), as_path(labelled), older, source=home)


def sample(run: PathArgument, n: int = 100, seed: int = 0, out: PathArgument | None = None) -> Path:
    """Write a sheet of `n` random images of a run, to label for `evaluate`. Returns its path."""
    from ..adapt.sample import write_sample

    return write_sample(as_path(run), n, seed, None if out is None else as_path(out))


def train_source(
    labelled: PathArgument, out: PathArgument, settings: SettingsArgument = None
) -> dict[str, Any]:
    """Train `student.arch` on labelled images into the model folder `out`.

    Returns a summary, which is also saved there as `training.json`. `out` must be new, empty, or
    an unaltered result of this function, which stays whole until the new model is.
    """
    from ..core.classes import Classes
    from ..core.labelled import read_labelled
    from ..flows.caches import prune_caches
    from ..flows.source_folder import check_folder, replace_model

    settings, folder = as_settings(settings), as_path(out).resolve()
    check_folder(folder)
    # These mistakes need not wait for torch.
    Classes.from_labels(sorted({label for _, label in read_labelled(as_path(labelled))}))
    from ..adapt.source import train_source

    try:
        return replace_model(folder, partial(train_source, as_path(labelled), settings))
    finally:
        prune_caches(settings)


def export(
    model: Any,
    onnx: PathArgument,
    *,
    classes: ClassesArgument = None,
    settings: SettingsArgument = None,
    module: Any = None,
) -> None:
    """Write any model that `predict` takes as ONNX, with its classes and preprocessing."""
    named, settings = as_classes(classes), as_settings(settings)
    from ..adapt.export import export_onnx

    export_onnx(model, as_path(onnx), settings, named, module)
