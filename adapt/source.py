"""Train a source model on labelled images, with ProDe's label smoothing and 90/10 split."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from ..core.classes import Classes
from ..core.labelled import read_labelled
from ..core.scan import no_images_error, scan_files
from ..core.settings import Settings
from .labels import hold_out
from .model_store import save_classifier
from .starts import blank_student
from .student_training import Learner


def train_source(labelled: Path, settings: Settings, out: Path) -> dict[str, Any]:
    """Write a model folder to `out`. The summary names the images kept for validation."""
    label_of = dict(read_labelled(labelled))
    scan = scan_files(label_of)
    if not scan.pictures:
        raise no_images_error(labelled, scan.skipped)
    classes = Classes.from_labels(sorted({label_of[picture.file] for picture in scan.pictures}))
    pictures, numbers = scan.distinct, {label: at for at, label in enumerate(classes.labels)}
    labels = torch.tensor([numbers[label_of[picture.file]] for picture in pictures])
    kept = hold_out(labels, settings.source.validation, settings.seed)

    training = settings.distill.model_copy(
        update=settings.source.model_dump(include={"epochs", "learning_rate"})
    )
    learner = Learner(blank_student(classes.labels, settings), pictures, labels, training, None)
    rows = (~kept).nonzero()[:, 0]
    for _, random in learner.trainer.epochs(
        learner.epoch_count(len(rows)), settings.seed, "Training"
    ):
        for batch, share in learner.batches(rows, random):
            logits = learner.logits(batch, random)
            loss = F.cross_entropy(
                logits, labels[batch].to(logits.device), label_smoothing=settings.source.smoothing
            )
            learner.trainer.step(loss, {"cross_entropy": loss}, share)
    model = learner.snapshot()
    save_classifier(model, out)

    validation = [picture for picture, is_kept in zip(pictures, kept, strict=True) if is_kept]
    hits = (
        model.logits(model.embeddings(validation)).argmax(1) == labels[kept] if validation else None
    )
    return {
        "classes": classes.labels,
        "images": len(pictures),
        "skipped": scan.skipped,
        "validation": [picture.file.name for picture in validation],
        "validation_accuracy": None if hits is None else 100 * hits.float().mean().item(),
        "curves": learner.trainer.curves,
    }
