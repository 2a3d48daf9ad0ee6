"""A classifier in training: its tail, if it has one, and a change to its head."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ..core.features import Features
from ..core.network import Network
from ..core.scan import Picture
from ..core.settings.learning import DistillSettings
from .classifier import Classifier
from .heads import ResidualHead
from .training import Trainer, inverse_decay, shuffled_batches


class Learner:
    """Trains `model` on `pictures`, with the optimiser of ProDe's code.

    `labels` [N] only serve to centre the head.
    """

    def __init__(
        self,
        model: Classifier,
        pictures: Sequence[Picture],
        labels: Tensor,
        settings: DistillSettings,
        folder: Path | None,
        extra_state: dict[str, Tensor] | None = None,
    ) -> None:
        self.model, self.pictures, self.settings = model, pictures, settings
        self.body = body = cast(Network, model.backbone)
        self.features = Features(body, "Embedding images with the student")
        self.embeddings = self.features.embeddings(pictures)
        centred = ResidualHead.centred(model.head, self.embeddings, labels)
        self.head = centred if settings.centre else ResidualHead(model.head)
        tail = [parameter.requires_grad_() for parameter in body.tail_parameters()]
        groups = [
            {"params": [self.head.change], "lr": settings.learning_rate},
            {"params": tail, "lr": settings.body_learning_rate},
        ]
        state = {"change": self.head.change, **{str(at): one for at, one in enumerate(tail)}}
        state |= dict(body.named_buffers()) if body.depth is None else {}
        optimizer = torch.optim.SGD(groups, momentum=0.9, nesterov=True, weight_decay=1e-3)
        self.trainer = Trainer(
            optimizer, inverse_decay, state | (extra_state or {}), body.compute, folder
        )

    def epoch_count(self, images: int) -> int:
        steps = math.ceil(images / self.settings.batch_size)
        return max(self.settings.epochs, math.ceil(self.settings.min_steps / steps))

    def batches(self, rows: Tensor, random: np.random.Generator) -> Iterator[tuple[Tensor, float]]:
        """One epoch's batches of `rows`, each with the share of the epoch that came before it."""
        count = math.ceil(len(rows) / self.settings.batch_size)
        for step, batch in enumerate(shuffled_batches(rows, count, random)):
            yield batch, step / count

    def logits(self, rows: Tensor, random: np.random.Generator) -> Tensor:
        """Logits [B, C] for training. Batch statistics adapt only when every layer trains."""
        body, views = self.body, random if self.settings.augment else None
        if body.depth == 0 and views is None:
            return self.head(self.embeddings[rows].to(body.compute.device))
        hidden = self.features.hidden([self.pictures[row] for row in rows.tolist()], views)
        body.train(body.depth is None and len(rows) > 1)
        with body.compute.autocast():
            embeddings = body.tail(hidden)
        body.eval()
        return self.head(embeddings.float())

    def snapshot(self) -> Classifier:
        """The classifier as it stands now."""
        return Classifier(self.body, self.head.merged(), self.model.labels)
