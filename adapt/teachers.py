"""Weigh CLIP and the source models by evidence that needs no labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from ..core.graph import nearest
from ..core.prior import evenness
from ..core.survey import as_teacher

SOURCE_SCALE = 2.0
MAX_SOURCE_MARGIN = 5.5
"""The lead of the top logit that label smoothing leaves; a bolder model is scaled down to it."""
NO_SUPPORT, FULL_SUPPORT = 0.2, 0.5
"""The agreement with the leading teacher at which another starts to count, and counts fully."""
MANY_CLASSES = 6
MIN_SPREAD = 0.35
"""CLIP's logits vary less than this when the names are alike to it, as serial numbers are."""
MARKED_SPREAD = 1.8
"""More than codes ever differ by, even if every image gets the same logits."""


@dataclass(frozen=True)
class Panel:
    """Each teacher's weight, from 0 to 1, and what the user should know about them."""

    clip: float
    sources: list[float]
    notes: list[str]

    def logits(self, clip: Tensor, sources: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The teachers' joint logits [N, C], and the correction [C] of CLIP's bias in them."""
        strongest = max(self.sources, default=0.0)
        joint, bias = (self.clip * (1 - strongest / 2) * part for part in as_teacher(clip))
        for weight, logits in zip(self.sources, sources, strict=True):
            if weight:
                joint = joint + SOURCE_SCALE * strongest * weight / sum(self.sources) * _tamed(
                    logits
                )
        return joint, bias


def tells_names_apart(logits: Tensor) -> bool:
    """Whether CLIP's preference among the names changes between images, or is very marked."""
    centred = logits - logits.mean(1, keepdim=True)
    size = centred.square().mean().sqrt()
    varies = centred.std(0).mean() if len(logits) >= 20 else size
    return bool(varies > MIN_SPREAD or size > MARKED_SPREAD)


def reads_names(logits: Tensor, nameless: Tensor) -> bool:
    """Whether CLIP tells the names apart, and prefers one to a prompt that names nothing [N]."""
    return tells_names_apart(logits) and bool((logits.amax(1) - nameless).mean() > 0)


def weigh_teachers(
    clip: Tensor, readable: bool, sources: Sequence[Tensor], points: Tensor
) -> Panel:
    """The most credible teacher leads, and the others count as far as they agree with it."""
    notes = []
    if not readable:
        notes.append(
            "CLIP hardly sees these class names in the images. If they are codes, describe each "
            "class in the class file (`SKU-104: red kettle`) so that it can help."
        )
    if not sources:
        return Panel(1.0, [], notes)
    teachers = [clip, *map(_tamed, sources)]
    neighbours = nearest(points, 3)[1]
    credible = [credibility(logits, neighbours) for logits in teachers]
    if not readable:
        credible[0] = -1.0
    for number, logits in enumerate(sources, start=1):
        if readable and looks_reordered(logits, clip):
            # CLIP can mix up a few names consistently; that it does so with many is not credible.
            credible[number if clip.shape[1] >= MANY_CLASSES else 0] = -1.0
            notes.append(
                f"Source model {number} groups the images as CLIP does, but under other labels: "
                "check the order of its classes."
            )
    leader = teachers[credible.index(max(credible))]
    support = [
        (agreement(one, leader) - NO_SUPPORT) / (FULL_SUPPORT - NO_SUPPORT) for one in teachers
    ]
    weights = [min(1.0, max(0.0, value)) for value in support]
    notes += [
        f"Source model {number} is no teacher: it hardly agrees with a more credible one."
        for number, weight in enumerate(weights[1:], start=1)
        if not weight
    ]
    return Panel(weights[0], _favour_credible(weights[1:], credible[1:]), notes)


def _favour_credible(weights: Sequence[float], credible: Sequence[float]) -> list[float]:
    """Scale down the less credible source models, so that they do not dilute a much better one."""
    pairs = [(weight, max(merit, 1e-6)) for weight, merit in zip(weights, credible, strict=True)]
    best = max((merit for weight, merit in pairs if weight), default=1.0)
    return [weight * (merit / best) ** 3 for weight, merit in pairs]


def agreement(first: Tensor, second: Tensor) -> float:
    """How often two sets of logits pick the same class: 0 at chance, 1 always."""
    return _above_chance((first.argmax(1) == second.argmax(1)).float(), first.shape[1])


def credibility(logits: Tensor, neighbours: Tensor) -> float:
    """High for a teacher that is sure, labels `neighbours` [N, k] alike and uses many classes."""
    labels, classes = logits.argmax(1), logits.shape[1]
    sure = _above_chance(logits.softmax(1).amax(1), classes)
    alike = (labels[neighbours] == labels[:, None]).float()
    coherent = _above_chance(alike, classes) if alike.numel() else 1.0
    return sure * max(coherent, 0.05) * evenness(logits) ** 0.5


def looks_reordered(source: Tensor, clip: Tensor) -> bool:
    """Whether the two hardly agree, yet mostly would if the source's outputs were permuted."""
    classes = clip.shape[1]
    if len(clip) < 5 * classes or agreement(source, clip) >= NO_SUPPORT:
        return False
    pairs = torch.bincount(source.argmax(1) * classes + clip.argmax(1), minlength=classes**2)
    table = pairs.view(classes, classes).numpy()
    matched = table[linear_sum_assignment(table, maximize=True)]
    # Leave out what any pairing would match: one image a class, and the largest class.
    matched_share = (matched.sum() - matched.max()) / max(1, len(clip) - matched.max())
    return matched_share > FULL_SUPPORT


def _above_chance(hits: Tensor, classes: int) -> float:
    return (hits.mean().item() - 1 / classes) / (1 - 1 / classes)


def _tamed(logits: Tensor) -> Tensor:
    margin = (logits.amax(1) - logits.mean(1)).mean().item()
    return logits * min(1.0, MAX_SOURCE_MARGIN / max(margin, 1e-6))
