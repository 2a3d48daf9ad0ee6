"""Points in classes, with a noisy teacher, for tests of the parts that only see features."""

import torch
import torch.nn.functional as F


def clusters(counts, seed=0, noise=1.5, lead=3.0, width=64):
    """Embeddings, true labels, and logits that lead by `lead` under `noise`."""
    random = torch.Generator().manual_seed(seed)
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    centres = torch.randn(len(counts), width, generator=torch.Generator().manual_seed(99))
    points = centres[labels] + torch.randn(len(labels), width, generator=random)
    logits = lead * F.one_hot(labels, len(counts))
    return points, labels, logits + noise * torch.randn(logits.shape, generator=random)


def accuracy(scores, labels):
    return (scores.argmax(1) == labels).float().mean().item()
