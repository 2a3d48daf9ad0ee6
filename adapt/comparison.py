"""Compare classifiers without labels. The scores are agreements, and say nothing of accuracy."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

PRIOR_IMAGES = 10
"""A held-out score is drawn towards the model's starting point as if by this many images."""
MIN_GAIN = 0.01
"""An adapted model must beat the start by this much, plus one image's worth."""


@dataclass(frozen=True)
class Candidate:
    """A model's logits: on all images, on held-out ones before it saw them, and before adapting."""

    final: Tensor
    held_out: Tensor
    origin: Tensor | None


@dataclass(frozen=True)
class Reference:
    """The refined `beliefs` [N, C], with each image's weight and whether it was held out."""

    beliefs: Tensor
    weights: Tensor
    held_out: Tensor
    absent_share: float

    def agreement(self, logits: Tensor) -> float:
        hits = logits.argmax(1) == self.beliefs.argmax(1)
        return ((hits * self.weights).sum() / self.weights.sum()).item()


def score_candidates(candidates: Mapping[str, Candidate], reference: Reference) -> dict[str, float]:
    """The mean of each one's agreement on this folder's images and, as estimated, on new ones.

    On held-out images, the consensus is the neighbours' vote plus the ensemble of the candidates.
    On classes that the folder lacks, a model is taken to be as good as it started, and a student
    without a source model has never seen those.
    """
    ensemble = torch.stack([one.held_out.softmax(1) for one in candidates.values()]).mean(0)
    consensus = (reference.beliefs[reference.held_out] + ensemble).argmax(1)
    weights, absent = reference.weights[reference.held_out], reference.absent_share
    scores = {}
    for name, one in candidates.items():
        origin = 0.0 if one.origin is None else reference.agreement(one.origin)
        hits = (weights * (one.held_out.argmax(1) == consensus)).sum().item()
        unseen = (hits + PRIOR_IMAGES * origin) / (weights.sum().item() + PRIOR_IMAGES)
        scores[name] = (
            reference.agreement(one.final) + (1 - absent) * unseen + absent * origin
        ) / 2
    return scores


def choose(scores: Mapping[str, float], images: int) -> str:
    """The best score, where `start` wins a near tie."""
    margin = MIN_GAIN + 1 / images
    return max(scores, key=lambda name: scores[name] + margin * (name == "start"))
