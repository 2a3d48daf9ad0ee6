"""Find the images that show none of the classes, by letting everyday names compete with them."""

import torch
from open_clip.zero_shot_metadata import IMAGENET_CLASSNAMES as VOCABULARY
from torch import Tensor

from ..core.clip import Clip
from ..core.graph import Graph
from ..core.settings import Settings

ALLOWANCE = 2.8
"""How far the best of a thousand names usually outscores the right class, in logits."""
SURENESS, USUAL_SURENESS = 5.0, 0.7
"""An image that fits one class far better than the others is less likely to be foreign."""
MAX_NAMES = 40
"""The most outputs that an open-set model spends on kinds of foreign image."""


def vocabulary_logits(clip: Clip, embeddings: Tensor, settings: Settings) -> Tensor:
    """Logits [N, V] of the everyday names."""
    vectors = clip.class_vectors([[name] for name in VOCABULARY], [settings.clip.prompt])
    return clip.scale * embeddings @ vectors.T


def foreign_odds(known: Tensor, everyday: Tensor, points: Tensor, settings: Settings) -> Tensor:
    """Log-odds [N] of being foreign, from the classes' logits [N, C] and the vocabulary's."""
    doubt = USUAL_SURENESS - known.softmax(1).amax(1)
    odds = everyday.amax(1) - known.amax(1) - ALLOWANCE + SURENESS * doubt
    k = min(settings.refine.neighbours, len(points) // (4 * known.shape[1]))
    if not k:
        return odds
    graph = Graph(points, torch.ones(len(points), 1), k)
    return graph.spread(odds[:, None], settings.refine.spread)[:, 0]


def foreign_kinds(everyday: Tensor) -> Tensor:
    """The vocabulary entries [K] that foreign images, with logits [N, V], choose most often."""
    votes = torch.bincount(everyday.argmax(1), minlength=everyday.shape[1])
    kinds = votes.argsort(descending=True, stable=True)[:MAX_NAMES]
    return kinds[votes[kinds] > 0]


def merge_foreign(logits: Tensor, classes: int) -> Tensor:
    """Logits [N, C + 1] whose last column stands for every output past the first `classes`."""
    return torch.cat([logits[:, :classes], logits[:, classes:].logsumexp(1, keepdim=True)], 1)
