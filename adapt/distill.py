"""ProDe (Algorithm 1): distil CLIP into the student, denoising the teacher along the way."""

import math
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from ..core.job import Job
from ..core.storage import write_json
from .classifier import Classifier
from .distill_source import source_logits, source_model
from .labels import HELD_OUT_FILE, Labels, read_labels
from .losses import denoise, prode_terms
from .model_store import load_classifier, save_classifier
from .proxy import Proxy
from .sparing import spare_absent
from .starts import zero_shot
from .student_training import Learner

MAX_PROMPT_STEPS = 8
"""With `distill.prompt` at `epoch`, a run of more epochs than this spaces the steps out."""
MAX_PROMPT_STRIDE = 20
"""Such a step is as long as one for each of the epoch's batches, up to this many."""


def distill(
    job: Job, labels: Path, finetuned: Path | None, auxiliary: Path | None, out: Path
) -> None:
    """Write the student to `out/student`."""
    settings, target = job.settings, read_labels(labels)
    if finetuned:
        teacher = load_classifier(finetuned / "clip", settings)
    else:
        teacher = zero_shot(target.outputs(job), target.phrases(job), settings)
    source = source_model(job, target, auxiliary)
    run = _Distillation(job, target, source, Proxy(job, teacher, target.phrases(job)), out)
    run.train()
    student = run.learner.snapshot()
    if settings.distill.centre and job.source_models and student.backbone.depth == 0:
        folder = run.learner.embeddings, target.beliefs.argmax(1), target.absent(job)
        student.head = spare_absent(source.head, student.head, *folder, run.source_logits)
    save_classifier(student, out / "student")
    save_file({"logits": run.held_out_logits}, out / HELD_OUT_FILE)
    write_json(out / "summary.json", {"curves": run.learner.trainer.curves})


class _Distillation:
    def __init__(
        self, job: Job, target: Labels, source: Classifier, proxy: Proxy, out: Path
    ) -> None:
        self.job, self.target, self.proxy, self.settings = job, target, proxy, job.settings.distill
        self.source_logits = source_logits(job, source)
        self.held_out_logits = self.source_logits[target.held_out].clone()
        state = proxy.state | {"held_out": self.held_out_logits}
        labels = target.beliefs.argmax(1)
        self.learner = Learner(source, job.sample, labels, self.settings, out, state)

    def train(self) -> None:
        """The held-out images are predicted halfway through, and only then join the others."""
        learner, held_out = self.learner, self.target.held_out
        epochs = learner.epoch_count(len(held_out))
        spacing = math.ceil(epochs / MAX_PROMPT_STEPS)
        for epoch, random in learner.trainer.epochs(epochs, self.job.settings.seed, "Distilling"):
            if epoch == (epochs + 1) // 2 or epochs == 1:
                self._predict_held_out()
            rows = torch.arange(len(held_out))
            rows = rows[~held_out] if 2 * epoch < epochs and epochs > 1 else rows
            seen = [
                self._step(batch, share, random) for batch, share in learner.batches(rows, random)
            ]
            if self.settings.prompt == "epoch" and epoch % spacing == 0:
                embeddings, logits = map(torch.cat, zip(*seen, strict=True))
                self.proxy.learn_prompt(embeddings, logits, min(len(seen), MAX_PROMPT_STRIDE))

    def _step(
        self, rows: Tensor, share: float, random: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """One step of Algorithm 1. Returns CLIP's embeddings and the student's logits."""
        settings, target = self.settings, self.target
        logits, embeddings = self.learner.logits(rows, random), self.proxy.embeddings(rows, random)
        if settings.prompt == "batch":
            self.proxy.learn_prompt(embeddings, logits)
        source, beliefs, prior = (
            tensor.to(logits.device)
            for tensor in (self.source_logits[rows], target.beliefs[rows], target.prior)
        )
        teacher = target.clip_weight.item() * self.proxy.logits(embeddings)
        if self.job.settings.refine.enabled:
            teacher = teacher + settings.label_weight * (beliefs + 1e-6).log()
        proxy = denoise(
            teacher, source, logits.detach(), settings.source_weight, settings.student_weight
        )
        terms = prode_terms(logits, proxy, prior, mi=settings.agreement == "mi")
        loss = settings.alpha * (terms["agreement"] + settings.gamma * terms["balance"])
        loss = loss + settings.beta * terms["pseudo_label"]
        if self.job.loss:
            loss = loss + terms.setdefault("custom", self.job.loss(logits, proxy))
        self.learner.trainer.step(loss, terms, share)
        return embeddings, logits.detach()

    def _predict_held_out(self) -> None:
        pictures = [self.job.sample[row] for row in self.target.held_out.nonzero()[:, 0]]
        if pictures:
            student = self.learner.snapshot()
            self.held_out_logits.copy_(student.logits(student.embeddings(pictures)))
