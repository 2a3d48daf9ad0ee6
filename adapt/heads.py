"""Change a Linear head as little as fitting a folder takes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .classifier import linear_head

RADIUS = 12.0
"""The typical length of a centred embedding, whichever encoder made it."""


class ResidualHead(nn.Module):
    """A frozen head plus a learnt `change`, which sees embeddings less `centre`, times `gain`.

    What all of a folder's images share is out of the change's sight. So it cannot raise the classes
    that are present across the board, which would erase those that are not.
    """

    weight: Tensor
    bias: Tensor
    centre: Tensor

    def __init__(self, head: nn.Linear, centre: Tensor | None = None, gain: float = 1.0) -> None:
        super().__init__()
        self.register_buffer("weight", head.weight.detach().clone())
        self.register_buffer("bias", head.bias.detach().clone())
        centre = torch.zeros(head.in_features) if centre is None else centre
        self.register_buffer("centre", centre.to(self.weight.device))
        self.gain = gain
        self.change = nn.Parameter(torch.zeros_like(self.weight))

    @classmethod
    def centred(cls, head: nn.Linear, embeddings: Tensor, labels: Tensor) -> "ResidualHead":
        """Centre on `embeddings` [N, D], with each class in `labels` [N] counting about equally."""
        weights = 1 / (torch.bincount(labels)[labels] + 1.0)
        centre = weights @ embeddings / weights.sum()
        radius = (embeddings - centre).norm(dim=1).mean().clamp(min=0.1 * centre.norm().item())
        return cls(head, centre, RADIUS / max(radius.item(), 1e-6))

    def forward(self, embeddings: Tensor) -> Tensor:
        change = F.linear((embeddings - self.centre) * self.gain, self.change)
        return F.linear(embeddings, self.weight, self.bias) + change

    def merged(self) -> nn.Linear:
        change = self.gain * self.change
        return linear_head(self.weight + change, self.bias - change @ self.centre)


def fit_head(head: nn.Linear, embeddings: Tensor, targets: Tensor, stiffness: float) -> nn.Linear:
    """Minimise Σ CE(targets [N, C]) + stiffness · ‖change‖², which is convex."""
    if not len(embeddings):
        return head
    model = ResidualHead.centred(head, embeddings, targets.argmax(1))
    embeddings, targets = (tensor.to(model.weight.device) for tensor in (embeddings, targets))
    optimizer = torch.optim.LBFGS(
        [model.change], max_iter=60, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        misfit = F.cross_entropy(model(embeddings), targets, reduction="sum")
        loss = (misfit + stiffness * model.change.square().sum()) / len(targets)
        loss.backward()
        return loss

    optimizer.step(objective)
    return model.merged()
