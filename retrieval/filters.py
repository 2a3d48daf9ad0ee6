"""The filters of PDB's Algorithm 1. Each takes unit image embeddings [N, D] of one
class's candidates and returns a mask [N] of those to keep.

The paper's Eqs. 4 and 6 are not in its supplement, so the formulas here are our stand-ins.
"""

import math

import torch
import torch.nn.functional as F
from sklearn.mixture import GaussianMixture
from torch import Tensor

STYLE_SHARE = 2 / 3
MIN_TEXTNESS = 0.005
"""A difference of cosines, chosen on OpenAI's ViT-B/32."""


def class_styles(target: Tensor, probabilities: Tensor) -> Tensor:
    """m [C, D]: per class, the mean of the `target` embeddings weighted by its probability.

    The target's mean counts as one more image of each class, so that a class which the target
    lacks takes the overall style, not that of whichever stray image was least unlike it.
    """
    return F.normalize(probabilities.T @ target + target.mean(0), dim=1)


def stylised_queries(texts: Tensor, styles: Tensor, alpha: float) -> Tensor:
    """Q [C, D], with q_j = normalise((1 − α)·text_j + α·m_j) (for the paper's Eq. 6)."""
    return F.normalize((1 - alpha) * texts + alpha * styles, dim=1)


def style_filter(images: Tensor, query: Tensor) -> Tensor:
    """Line 2: the two thirds that are nearest to the class's stylised query."""
    rank = (images @ query).argsort(descending=True, stable=True).argsort()
    return rank < math.ceil(STYLE_SHARE * len(images))


def concept_matching_filter(
    images: Tensor, queries: Tensor, label: int, scale: float, gamma: float
) -> Tensor:
    """Line 3: δ_j > γ, where δ is the softmax over all stylised queries at CLIP's temperature."""
    return (scale * images @ queries.T).softmax(1)[:, label] > gamma


def gmm_filter(images: Tensor, text_direction: Tensor) -> Tensor:
    """Line 5: fit two Gaussians to how text-like the images are, and drop one that is text.

    A mixture fitted to whole embeddings would part photos from drawings instead.
    """
    scores = (images @ text_direction).double()[:, None]
    is_text = scores[:, 0] > MIN_TEXTNESS
    if is_text.all() or not is_text.any():
        return ~is_text
    start = torch.stack([scores[~is_text].mean(0), scores[is_text].mean(0)]).numpy()
    mixture = GaussianMixture(2, covariance_type="tied", means_init=start, random_state=0)
    component = mixture.fit_predict(scores.numpy())
    return torch.as_tensor(mixture.means_)[component, 0] <= MIN_TEXTNESS
