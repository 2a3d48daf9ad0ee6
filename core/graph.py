"""The target images as a neighbour graph in a space shared by several encoders."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

DIMENSIONS = 96
"""Principal components kept of each encoder."""
COPY_SIMILARITY = 0.88
"""Images this close in the joint space count as copies of one another."""
ONE_WAY_WEIGHT = 0.1
"""What an edge is worth when only one end counts the other among its neighbours."""
REFERENCE_WEIGHT = 0.08
"""The summed edge weight of a loosely connected image, against which `spread` is scaled."""
COHERENT = 0.7
"""If fewer images than this share their nearest neighbour's label, they lean on neighbours less."""
BLOCK = 1024

View = tuple[Tensor, float]
"""One encoder's embeddings [N, D] and its weight in the joint space."""


def joint_space(views: Sequence[View]) -> Tensor:
    """Unit vectors [N, D]: each view centred and half whitened, then all side by side."""
    return F.normalize(torch.cat([_half_whiten(x) * weight for x, weight in views], 1), dim=1)


def _half_whiten(embeddings: Tensor) -> Tensor:
    x = F.normalize(embeddings, dim=1)
    directions, sizes = _principal_components(x - x.mean(0))
    # N images pin down only about N / 8 directions; the rest are not blown up.
    floor = sizes[min(len(sizes) - 1, len(x) // 8)]
    return F.normalize(directions * sizes / (sizes**2 + floor**2 + 1e-9) ** 0.25, dim=1)


def _principal_components(x: Tensor) -> tuple[Tensor, Tensor]:
    """The leading left singular vectors and values, by subspace iteration from a fixed start."""
    start = torch.randn(x.shape[1], 2 * DIMENSIONS, generator=torch.Generator().manual_seed(0))
    basis = torch.linalg.qr(x @ start).Q
    for _ in range(3):
        basis = torch.linalg.qr(x @ (x.T @ basis)).Q
    rotation, sizes, _ = torch.linalg.svd(basis.T @ x, full_matrices=False)
    return basis @ rotation[:, :DIMENSIONS], sizes[:DIMENSIONS]


def group_copies(points: Tensor) -> Tensor:
    """A group number [N] for each image, shared by near-copies and rising with first appearance.

    A group is what lies close to its first image, so no chain of small steps joins two classes.
    """
    groups, count = np.full(len(points), -1), 0
    for start in range(0, len(points), BLOCK):
        close = (points[start : start + BLOCK] @ points.T > COPY_SIMILARITY).numpy()
        for row, copies in enumerate(close, start):
            if groups[row] < 0:
                groups[copies & (groups < 0)] = groups[row] = count
                count += 1
    return torch.from_numpy(groups)


def group_means(values: Tensor, groups: Tensor) -> Tensor:
    """The mean [G, D] of each group's rows."""
    sizes = torch.bincount(groups)
    return (
        values.new_zeros(len(sizes), values.shape[1]).index_add_(0, groups, values) / sizes[:, None]
    )


def nearest(points: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Similarities and indices [N, k] of each point's nearest others, a block of rows at a time."""
    found = []
    for start in range(0, len(points), BLOCK):
        similarities = points[start : start + BLOCK] @ points.T
        similarities.diagonal(start).fill_(-2)
        found.append(similarities.topk(min(k, len(points) - 1)))
    return torch.cat([top.values for top in found]), torch.cat([top.indices for top in found])


class Graph:
    """Edges to up to `k` nearest images, weakened where the teachers' `beliefs` [N, C] differ.

    An image has at most half as many as its class seems to have images, so that a rare class is
    not outvoted by the one beside it.
    """

    def __init__(self, points: Tensor, beliefs: Tensor, k: int) -> None:
        similarities, neighbours = nearest(points, k)
        roots, (count, k) = beliefs.sqrt(), neighbours.shape
        overlap = torch.stack([(roots * roots[column]).sum(1) for column in neighbours.T], 1)
        reach = (beliefs @ beliefs.sum(0) / 2).round().clamp(min=1)
        within_reach = torch.arange(k) < reach[:, None]
        weights = similarities.clamp(min=0) ** 3 * overlap.sqrt() * within_reach
        layout = (weights.flatten().numpy(), neighbours.flatten().numpy(), np.arange(count + 1) * k)
        directed = sparse.csr_array(layout, shape=(count, count))
        mutual, either = directed.minimum(directed.T), directed.maximum(directed.T)
        self.edges = mutual + ONE_WAY_WEIGHT * (either - mutual)
        labels = beliefs.argmax(1)
        coherence = (labels[neighbours[:, 0]] == labels).float().mean().item()
        self.own_weight = REFERENCE_WEIGHT * max(1.0, COHERENT / (coherence + 0.02)) ** 4

    def spread(self, values: Tensor, weight: float) -> Tensor:
        """Pull each row of `values` [N, C] towards its neighbours'. A lone image keeps its own."""
        own = self.own_weight * (1 - weight) / weight
        total = own + self.edges.sum(1)[:, None]
        given = result = values.numpy()
        for _ in range(12):
            result = (own * given + self.edges @ result) / total
        return torch.from_numpy(result).float()
