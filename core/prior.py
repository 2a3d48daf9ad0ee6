"""Tell a teacher's bias towards some classes from a folder that really holds more of them."""

import torch
from torch import Tensor

from .graph import group_means

UNEVEN, EVEN = 0.5, 0.85
"""Below the first `evenness` a folder is taken as skewed, and above the second as near uniform."""
FOLLOW, BALANCE = -0.8, 1.75
"""The `strength` of `rebalance` for those two kinds of folder."""
ENTROPY_WEIGHT = 0.7
"""Below 1, since graph-smoothed labels never fit the logits as tightly as the best split would."""


def evenness(scores: Tensor) -> float:
    """The effective number of predicted classes in `scores` [N, C], as a share of C."""
    shares = torch.bincount(scores.argmax(1)) / len(scores)
    return torch.special.entr(shares).sum().exp().item() / scores.shape[1]


def balance_strength(scores: Tensor) -> float:
    """Balance a folder whose `scores` [N, C] look even; in a skewed one, follow the counts."""
    classes = scores.shape[1]
    beyond_one = (evenness(scores) * classes - 1) / (classes - 1)
    even = min(1.0, max(0.0, (beyond_one - UNEVEN) / (EVEN - UNEVEN)))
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


def partition_likelihood(logits: Tensor, labels: Tensor) -> float:
    """The mean log-likelihood of `logits` [N, C] as one Gaussian for each of the `labels` [N].

    Splitting a class must tighten the Gaussians by more than it costs in entropy. Neither a bias
    nor the scale of the logits affects which of two labellings wins.
    """
    x, groups = (
        (logits - logits.mean(1, keepdim=True)).double(),
        labels.unique(return_inverse=True)[1],
    )
    shares, residuals = torch.bincount(groups) / len(x), x - group_means(x, groups)[groups]
    covariance = residuals.T @ residuals / max(1, len(x) - len(shares))
    covariance.diagonal().add_(0.02 * x.var(0).mean() + 1e-9)
    return (-covariance.logdet() / 2 - ENTROPY_WEIGHT * torch.special.entr(shares).sum()).item()


def background(logits: Tensor) -> Tensor:
    """Each class's usual logit [C] on images of other classes, every class counting about equally.

    Unlike the plain mean, this hardly depends on which classes the folder holds.
    """
    beliefs = logits.softmax(1)
    weights = (beliefs / (beliefs.sum(0) + 1)).sum(1, keepdim=True) * (1 - beliefs)
    centred = logits - logits.mean(1, keepdim=True)
    return (weights * centred).sum(0) / (weights.sum(0) + 1)
