"""ProDe's proxy: CLIP's view of the target images, through a prompt that learns."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..core.clip import Clip
from ..core.features import Features
from ..core.job import Job
from .classifier import Classifier
from .losses import mutual_information
from .prompt import TextClassifier

PROMPT_LEARNING_RATE = 1e-3
"""The authors' constant rate of plain SGD."""


class Proxy:
    """`teacher`'s logits for rows of `job.sample`."""

    def __init__(self, job: Job, teacher: Classifier, phrases: Sequence[Sequence[str]]) -> None:
        clip = teacher.backbone
        assert isinstance(clip, Clip)
        self.job, self.clip, self.bias = job, clip, teacher.head.bias.detach()
        self.features = Features(clip, "Embedding the target with CLIP")
        self.cached = None if job.settings.distill.augment else self.features.embeddings(job.sample)
        start = teacher.head.weight.detach() / clip.scale
        learns = job.settings.distill.prompt != "off"
        self.text = TextClassifier(clip, phrases, job.settings.clip.prompt, start, learns)
        self.vectors = start.clone()

    @property
    def state(self) -> dict[str, Tensor]:
        return {"prompt": self.text.context, "class_vectors": self.vectors}

    @torch.no_grad()
    def embeddings(self, rows: Tensor, random: np.random.Generator) -> Tensor:
        if self.cached is not None:
            return self.cached[rows].to(self.vectors.device)
        hidden = self.features.hidden([self.job.sample[row] for row in rows], random)
        with self.clip.compute.autocast():
            return self.clip.tail(hidden)

    def logits(self, embeddings: Tensor) -> Tensor:
        return self.clip.scale * embeddings @ self.vectors.T + self.bias

    def learn_prompt(self, embeddings: Tensor, student: Tensor, batches: int = 1) -> None:
        """Raise MI(CLIP, `student` [B, C]) by one step that stands for `batches` steps."""
        context = self.text.context
        if context.requires_grad:
            logits = self.clip.scale * embeddings @ self.text().T + self.bias
            information = mutual_information(logits.softmax(1), student.detach().softmax(1))
            (gradient,) = torch.autograd.grad(information, context)
            with torch.no_grad():
                context += batches * PROMPT_LEARNING_RATE * gradient
                self.vectors.copy_(self.text())
