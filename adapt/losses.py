"""The losses of PDB and ProDe. Logits and probabilities are [B, C]; each loss is a scalar."""

import torch
import torch.nn.functional as F
from torch import Tensor

TINY = 1e-8
MIN_CLASSES_IN_PLAY = 128


def classes_in_play(probabilities: Tensor, per_image: int) -> Tensor:
    """The classes [K] that a batch gives the most probability to, in their own order.

    A batch concerns few of many classes. Leaving out the rest keeps a step's cost flat in C.
    """
    count = max(MIN_CLASSES_IN_PLAY, per_image * len(probabilities))
    ranked = probabilities.detach().sum(0).argsort(descending=True, stable=True)
    return ranked[:count].sort().values


def generalised_cross_entropy(logits: Tensor, labels: Tensor, q: float) -> Tensor:
    """(1 − p_y^q) / q (Zhang and Sabuncu 2018), which tends to cross-entropy as q tends to 0."""
    surprise = F.cross_entropy(logits, labels, reduction="none")
    return (-torch.expm1(-q * surprise) / q if q else surprise).mean()


def balance(probabilities: Tensor, prior: Tensor) -> Tensor:
    """Σ q log(q / prior), with q the batch's mean prediction.

    With a uniform prior this is ProDe's Σ q log q, plus the constant log C.
    """
    q = probabilities.mean(0)
    return (q * ((q + TINY).log() - (prior + TINY).log())).sum()


def information_maximisation(logits: Tensor, prior: Tensor) -> Tensor:
    """Mean entropy plus `balance`: be sure of each image, and match the prior over the batch."""
    probabilities = logits.softmax(1)
    entropy = -(probabilities * logits.log_softmax(1)).sum(1).mean()
    return entropy + balance(probabilities, prior)


def mutual_information(first: Tensor, second: Tensor) -> Tensor:
    """MI of the symmetrised C × C joint of two sets of probabilities (Ji et al. 2019).

    Past four classes an image, those that are not in play count as one class.
    """
    if len(kept := classes_in_play(first + second, per_image=4)) < first.shape[1]:
        first, second = (_pool_others(one, kept) for one in (first, second))
    joint = first.T @ second / len(first)
    joint = (joint + joint.T) / 2
    marginal = (joint.sum(1) + TINY).log()
    return (joint * ((joint + TINY).log() - marginal[:, None] - marginal[None, :])).sum()


def _pool_others(probabilities: Tensor, kept: Tensor) -> Tensor:
    others = probabilities.index_fill(1, kept, 0).sum(1, keepdim=True)
    return torch.cat([probabilities[:, kept], others], 1)


def denoise(
    teacher: Tensor, source: Tensor, student: Tensor, source_weight: float, student_weight: float
) -> Tensor:
    """ProDe's Eq. 5, p' = softmax(v − ω(s − t)), with a separate ω for s and for t."""
    return (teacher - source_weight * source + student_weight * student).softmax(1)


def prode_terms(logits: Tensor, proxy: Tensor, prior: Tensor, mi: bool = True) -> dict[str, Tensor]:
    """The terms of ProDe's Eq. 6, L = α(agreement + γ·balance) + β·pseudo_label, for p' = `proxy`.

    The agreement is −MI(p', p) or, for the paper's ablation, KL(p' ‖ p).
    """
    probabilities = logits.softmax(1)
    if mi:
        agreement = -mutual_information(proxy, probabilities)
    else:
        agreement = F.kl_div(logits.log_softmax(1), proxy, reduction="batchmean")
    return {
        "agreement": agreement,
        "balance": balance(probabilities, prior),
        "pseudo_label": F.cross_entropy(logits, proxy.argmax(1)),
    }
