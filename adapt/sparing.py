"""Keep adapting to this folder from erasing the classes that it lacks."""

import torch
from torch import Tensor, nn

from .classifier import linear_head

SLACK = 0.025
"""The share of a folder's labels that each step may give up, if nearly all classes are absent."""
LIFT = 0.7
"""The most that absent classes are raised, as a share of what the others have gained on them."""
SHARES = [step / 20 for step in range(21)]


@torch.no_grad()
def spare_absent(
    start: nn.Linear,
    head: nn.Linear,
    embeddings: Tensor,
    labels: Tensor,
    absent: Tensor,
    origin: Tensor,
) -> nn.Linear:
    """Give back to the `absent` classes [C] whatever the folder's own `labels` [N] can do without.

    The head moves back towards `start`. Then the absent classes' biases rise, to make up for what
    the others have gained since `origin`, the logits [N, C] before any adapting.
    """
    if not absent.any():
        return head
    embeddings, labels, absent, origin = (
        one.to(head.weight.device) for one in (embeddings, labels, absent, origin)
    )
    before, after, slack = start(embeddings), head(embeddings), SLACK * absent.float().mean().item()

    def fit(logits: Tensor) -> float:
        return (logits.argmax(1) == labels).float().mean().item()

    floor = fit(after) - slack
    kept = next((share for share in SHARES if fit(before.lerp(after, share)) >= floor), 1.0)
    logits = before.lerp(after, kept)
    change = logits - origin
    gained = (change.gather(1, labels[:, None]).mean() - change[:, absent].mean()).clamp(min=0)
    lifts = (LIFT * share * gained * absent for share in reversed(SHARES))
    lift = next((lift for lift in lifts if fit(logits + lift) >= floor - slack), 0)
    bias = start.bias.lerp(head.bias, kept) + lift
    return linear_head(start.weight.lerp(head.weight, kept), bias)
