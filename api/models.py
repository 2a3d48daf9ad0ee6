"""Using, scoring and making models. None of these starts Prefect."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.errors import UserError
from .arguments import (
    ClassesArgument,
    PathArgument,
    SettingsArgument,
    as_classes,
    as_path,
    as_settings,
)

if TYPE_CHECKING:
    from ..adapt.evaluate import Evaluation
    from ..adapt.predict import Predicted

TRAINING_FILE = "training.json"


def predict(
    model: Any,
    images: PathArgument,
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

    return predict(model, as_path(images), as_path(out), settings, named, module)


def evaluate(
    predictions: PathArgument, labelled: PathArgument, against: PathArgument | None = None
) -> Evaluation:
    """Score a predictions file by a folder per class or a list of labels.

    With `against`, an older predictions file, the two are also compared image by image.
    """
    from ..adapt.evaluate import evaluate

    older = None if against is None else as_path(against)
    return evaluate(as_path(predictions), as_path(labelled), older)


def sample(run: PathArgument, n: int = 100, seed: int = 0, out: PathArgument | None = None) -> Path:
    """Write a sheet of `n` random images of a run, to label for `evaluate`. Returns its path."""
    from ..adapt.sample import write_sample

    return write_sample(as_path(run), n, seed, None if out is None else as_path(out))


def train_source(
    labelled: PathArgument, out: PathArgument, settings: SettingsArgument = None
) -> dict[str, Any]:
    """Train `student.arch` on labelled images into the model folder `out`.

    Returns a summary, which is also saved there as `training.json`. `out` must be new, empty, or
    an earlier result of this function, which stays whole until the new model is.
    """
    from ..core.labelled import read_labelled
    from ..core.storage import write_json

    settings, folder = as_settings(settings), as_path(out).resolve()
    if folder.exists() and any(folder.iterdir()) and not (folder / TRAINING_FILE).exists():
        raise UserError(f"{out} holds files that train-source did not write: choose another --out.")
    list(read_labelled(as_path(labelled)))  # Its mistakes need not wait for torch.
    from ..adapt.source import train_source

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
        summary = train_source(as_path(labelled), settings, Path(scratch))
        write_json(folder / TRAINING_FILE, {"format": 1, **summary})
        for file in filter(Path.is_file, list(Path(scratch).rglob("*"))):
            place = folder / file.relative_to(scratch)
            place.parent.mkdir(exist_ok=True)
            file.replace(place)
    return summary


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
