"""Refine a teacher's labels with the structure of the unlabelled images."""

from torch import Tensor

from .graph import Graph
from .prior import FOLLOW, balance_strength, evenness, partition_likelihood, rebalance
from .settings.learning import RefineSettings

TEACHER_WEIGHT = 0.7
MEANS_WEIGHT = 7.0
"""The weights of the teacher's log-probabilities and of the cosine to a class's mean."""
SHARPNESS = 3.0
ROUNDS = 7
HALF_TRUST = 8.0
"""With this many images a class, statistics of the folder get half their full weight."""
COUNTABLE = 6.0
"""With fewer images a class than this, the counts are mostly chance."""


def images_per_class(scores: Tensor) -> float:
    """The number of images in a typical class that is present."""
    return len(scores) / (evenness(scores) * scores.shape[1])


def trust_in_folder(scores: Tensor) -> float:
    """From 0, for a folder too small to say anything, towards 1."""
    return images_per_class(scores) / (images_per_class(scores) + HALF_TRUST)


def refine_labels(logits: Tensor, bias: Tensor, points: Tensor, settings: RefineSettings) -> Tensor:
    """Class probabilities [N, C] from a teacher's `logits` [N, C] and the `joint_space` [N, D].

    Uneven predictions have two readings. The teacher is biased, and needs `bias` [C] and balancing;
    or it is right, and the folder is skewed. Both are followed through, and the likelier is kept.
    """
    if len(points) < 3:
        return logits.softmax(1)
    corrected = _refine(logits + bias, points, settings, strength=None)
    if images_per_class(logits) < COUNTABLE:
        return corrected
    followed = _refine(logits, points, settings, FOLLOW)
    return max(corrected, followed, key=lambda one: partition_likelihood(logits, one.argmax(1)))


def _refine(
    logits: Tensor, points: Tensor, settings: RefineSettings, strength: float | None
) -> Tensor:
    """Spread beliefs over the graph, then sharpen them by rounds of class means."""
    graph = Graph(points, logits.softmax(1), settings.neighbours)
    if strength is None:
        # A skew that survives a bounded push towards balance is the folder's, not the teacher's.
        nudged = rebalance(logits, strength=5.0, limit=2.0).softmax(1)
        strength = balance_strength(graph.spread(nudged, settings.spread))
    strength *= min(1.0, images_per_class(logits) / COUNTABLE)

    def settle(scores: Tensor) -> Tensor:
        spread = graph.spread(rebalance(scores, strength).softmax(1), settings.spread)
        # Following the counts in full a second time would swallow the rare classes.
        return rebalance(SHARPNESS * (spread + 1e-6).log(), max(strength, strength / 2)).softmax(1)

    teacher = TEACHER_WEIGHT * rebalance(logits, strength)
    beliefs, weight = settle(logits), MEANS_WEIGHT * trust_in_folder(logits)
    for _ in range(ROUNDS):
        beliefs = settle(teacher + weight * cosine_to_means(points, beliefs))
    return beliefs


def cosine_to_means(points: Tensor, beliefs: Tensor) -> Tensor:
    """Each point's cosine [N, C] to each class's mean, taken without that point itself."""
    sums = beliefs.T @ points
    dots = points @ sums.T
    squares = sums.square().sum(1) - 2 * beliefs * dots + beliefs.square()
    return (dots - beliefs) / (squares.clamp(min=0) + 1e-3).sqrt()
