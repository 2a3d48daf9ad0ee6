"""ProDe's source model, from which the student starts: the user's own, or a stand-in."""

import copy
from pathlib import Path
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.job import Job
from ..core.network import Network
from ..retrieval.shards import AuxiliarySet, read_auxiliary
from .classifier import Classifier, linear_head
from .heads import fit_head
from .labels import Labels
from .model_store import load_classifier
from .starts import blank_student

STAND_IN_STIFFNESS = 10.0


def source_model(job: Job, target: Labels, auxiliary: Path | None) -> Classifier:
    """The user's best model, with a blank output for each kind of foreign image; or a stand-in."""
    folder = target.best_source(job)
    if folder is None:
        return _stand_in(job, target, read_auxiliary(auxiliary, job.classes) if auxiliary else [])
    source, added = load_classifier(folder, job.settings, training=True), len(target.foreign)
    weight = F.pad(source.head.weight, (0, 0, 0, added))
    head = linear_head(weight, F.pad(source.head.bias, (0, added)))
    return Classifier(source.backbone, head, target.outputs(job))


def _stand_in(job: Job, target: Labels, sets: list[AuxiliarySet]) -> Classifier:
    """A head fitted to the auxiliary images or, if there are none, to the refined labels."""
    model = blank_student(target.outputs(job), job.settings)
    pairs = (pair for one in sets for pair in zip(one.pictures, one.labels, strict=True))
    if retrieved := {picture.digest: (picture, label) for picture, label in pairs}:
        pictures, labels = zip(*retrieved.values(), strict=True)
        embeddings = model.embeddings(pictures)
        beliefs = F.one_hot(torch.tensor(labels), len(model.labels)).float()
    else:
        embeddings = model.embeddings(job.sample)[~target.held_out]
        beliefs = target.beliefs[~target.held_out]
    model.head = fit_head(model.head, embeddings, beliefs, STAND_IN_STIFFNESS)
    return model


@torch.no_grad()
def source_logits(job: Job, source: Classifier) -> Tensor:
    """Eq. 5's s [N, C]. Batches of two in training mode make the authors' a weak, noisy copy."""
    body = cast(Network, source.backbone)
    if job.settings.distill.source_logits == "plain" or len(job.sample) < 2:
        return source.logits(source.embeddings(job.sample))
    noisy, parts = copy.deepcopy(body.module).train(), []
    for rows in torch.arange(len(job.sample)).tensor_split(len(job.sample) // 2):
        images = (job.sample[row].image(body.preprocess.decode_side) for row in rows)
        crops = list(map(body.preprocess.crop, images))
        with body.compute.autocast():
            parts.append(noisy(body.normalise(crops)).float().cpu())
    return source.logits(torch.cat(parts))
