"""From what several models see in the images to one set of refined labels."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..core.classes import Classes
from ..core.clip import Clip
from ..core.errors import UserError
from ..core.graph import group_copies, group_means, joint_space
from ..core.refine import refine_labels
from ..core.settings import Settings
from ..core.survey import fitted_vectors
from .foreign import foreign_kinds, foreign_odds, vocabulary_logits
from .teachers import Panel, agreement, reads_names, tells_names_apart, weigh_teachers

VIEW_WEIGHTS = {"clip": 1.0, "student": 0.7, "extra": 1.4}
"""Each kind of encoder's weight in the graph. Several of one kind share it."""
NAMELESS = ("thing", "object")
MANY_FOREIGN = 0.3

Evidence = dict[str, Tensor]
"""A row per image: embeddings under `clip`, `student/I` and `extra`, logits under `source/I`."""


@dataclass(frozen=True)
class Consensus:
    """`beliefs` [N, C + K] cover the classes, then the K `foreign` vocabulary entries."""

    beliefs: Tensor
    groups: Tensor
    foreign: Tensor
    panel: Panel
    source_agreements: list[float]


def find_consensus(
    evidence: Evidence, clip: Clip, classes: Classes, settings: Settings
) -> Consensus:
    """Near-copies count once; the teachers are weighed, and their labels refined over the graph."""
    groups = group_copies(_points(evidence))
    merged = {name: group_means(rows, groups) for name, rows in evidence.items()}
    points, images = _points(merged), merged["clip"]
    sources = [rows for name, rows in sorted(merged.items()) if name.startswith("source/")]
    logits = clip.scale * images @ fitted_vectors(clip, classes.phrases, images, settings).T
    vectors = clip.class_vectors([*classes.phrases, NAMELESS], [settings.clip.prompt])
    plain, nameless = (clip.scale * images @ vectors.T).split([len(classes), 1], dim=1)
    distinct = tells_names_apart(logits)
    if settings.open_set and not distinct:
        raise UserError(
            "--open-set needs class names that CLIP can read: describe each class in the class "
            "file, as in `SKU-104: red kettle`."
        )

    everyday = vocabulary_logits(clip, images, settings)
    foreign = foreign_odds(plain, everyday, points, settings) > 0
    known = ~foreign if settings.open_set and not foreign.all() else torch.ones_like(foreign)
    sources = [rows[known] for rows in sources]
    readable = reads_names(logits[known], nameless[known, 0])
    panel = weigh_teachers(logits[known], readable, sources, points[known])
    beliefs = torch.zeros_like(logits)
    beliefs[known] = refine_labels(
        *panel.logits(logits[known], sources), points[known], settings.refine
    )

    agreements = [agreement(rows, beliefs[known]) for rows in sources]
    kinds = foreign_kinds(everyday[foreign & settings.open_set])
    if len(kinds):
        beliefs = torch.cat(
            [beliefs * ~foreign[:, None], everyday[:, kinds].softmax(1) * foreign[:, None]], 1
        )
    notes = _foreign_notes(foreign.float().mean().item(), settings.open_set) if distinct else []
    panel = replace(panel, notes=panel.notes + notes)
    return Consensus(beliefs[groups], groups, kinds, panel, agreements)


def _points(evidence: Evidence) -> Tensor:
    kinds = {name: name.partition("/")[0] for name in sorted(evidence)}
    return joint_space(
        [
            (evidence[name], VIEW_WEIGHTS[kind] / list(kinds.values()).count(kind) ** 0.5)
            for name, kind in kinds.items()
            if kind in VIEW_WEIGHTS
        ]
    )


def _foreign_notes(share: float, open_set: bool) -> list[str]:
    if open_set and not share:
        return ["No image looks foreign, so the models have not learnt to answer `unknown`."]
    if not open_set and share > MANY_FOREIGN:
        return [
            f"About {share:.0%} of the images look like none of the classes: add the missing "
            "classes, or pass --open-set to label them `unknown`."
        ]
    return []
