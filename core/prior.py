"""Tell a teacher's bias towards some classes from a folder that really holds more of them."""

import torch
from torch import Tensor

UNEVEN, EVEN = 0.5, 0.85
"""Below the first `evenness` a folder is taken as skewed, and above the second as near uniform."""
FOLLOW, BALANCE = -0.8, 1.75
"""The `strength` of `rebalance` for those two kinds of folder."""


def evenness(scores: Tensor) -> float:
    """The effective number of predicted classes in `scores` [N, C], as a share of C."""
    shares = torch.bincount(scores.argmax(1)) / len(scores)
    return torch.special.entr(shares).sum().exp().item() / scores.shape[1]


def balance_strength(measured_evenness: float) -> float:
    """Balance a folder that looks even; in a skewed one, follow the counts instead."""
    even = min(1.0, max(0.0, (measured_evenness - UNEVEN) / (EVEN - UNEVEN)))
    return FOLLOW * (1 - even) + BALANCE * even**2


def rebalance(logits: Tensor, strength: float, limit: float = 5.0) -> Tensor:
    """Add to each class the bias b that solves b = −strength · log(count / mean count).

    Infinite strength would be Sinkhorn's exact balancing, and −1 the EM estimate of a prior.
    With |b| at most `limit`, images do not move to a class that the teacher firmly rules out.
    """
    likelihoods, bias = logits.softmax(1) + 1e-30, torch.zeros(logits.shape[1])
    for _ in range(15):
        factors = bias.exp()
        counts = factors * ((likelihoods @ factors).reciprocal() @ likelihoods)
        excess = ((counts + 1) / (counts.mean() + 1)).log()
        bias = (bias - (strength * excess + bias) / (1 + max(strength, 0))).clamp(-limit, limit)
    return logits + bias


def background(logits: Tensor) -> Tensor:
    """Each class's usual logit [C] on images of other classes, every class counting about equally.

    Unlike the plain mean, this hardly depends on which classes the folder holds.
    """
    beliefs = logits.softmax(1)
    weights = (beliefs / (beliefs.sum(0) + 1)).sum(1, keepdim=True) * (1 - beliefs)
    centred = logits - logits.mean(1, keepdim=True)
    return (weights * centred).sum(0) / (weights.sum(0) + 1)
