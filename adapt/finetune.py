"""PDB: tune CLIP with LoRA through the auxiliary sets, with a loss on the target images."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from ..core.clip import Clip, load_clip
from ..core.features import Features
from ..core.job import Job
from ..core.scan import Picture
from ..core.storage import write_json
from ..core.survey import class_bias, fitted_vectors
from ..retrieval.shards import AuxiliarySet, read_auxiliary
from .classifier import Classifier, linear_head
from .heads import fit_head
from .labels import HELD_OUT_FILE, Labels, read_labels
from .lora import add_lora, export_clip, lora_parameters
from .losses import TINY, classes_in_play, generalised_cross_entropy, information_maximisation
from .model_store import load_classifier, save_classifier
from .prompt import TextClassifier
from .sparing import spare_absent
from .training import Trainer, shuffled_batches, warm_cosine

INFORMATION_WEIGHT = 0.3
STIFFNESS, ABSENT_STIFFNESS = 6.0, 50.0
"""Of the head's fit: always, and in proportion to the share of classes that are absent."""


def finetune(job: Job, labels: Path, auxiliary: Path | None, out: Path) -> None:
    """Write the adapted CLIP to `out/clip`."""
    target = read_labels(labels)
    sets = read_auxiliary(auxiliary, job.classes) if auxiliary else []
    tuning = _Tuning(job, load_clip(job.settings), target, out)
    tuning.train(sets)
    export_clip(tuning.clip, tuning.adapted, out / "clip")
    save_classifier(Classifier(tuning.clip, tuning.head(), target.outputs(job)), out / "clip")
    curves, origin = tuning.trainer.curves, tuning.origin
    del tuning  # The merged model takes its place in memory.
    _finish_head(job, target, origin, out)
    write_json(out / "summary.json", {"curves": curves})


def drop_patches(tokens: Tensor, share: float, random: np.random.Generator) -> Tensor:
    """Of `tokens` [B, L, W], the class token and a random `share` of the others.

    It saves time, and stands in for the augmentation that a cached trunk rules out.
    """
    order = random.random(tokens.shape[:2])
    order[:, 0] = -1
    kept = torch.from_numpy(order.argsort(1)[:, : 1 + math.ceil(share * (tokens.shape[1] - 1))])
    return tokens[torch.arange(len(tokens))[:, None], kept]


class _Tuning:
    """CLIP with adapters, and the two losses that train them."""

    def __init__(self, job: Job, clip: Clip, target: Labels, out: Path) -> None:
        self.job, self.clip, self.target, self.settings = job, clip, target, job.settings.finetune
        self.features = Features(clip, "Embedding auxiliary images with CLIP")
        self.start, self.bias, self.origin = self._starting_head()
        self.adapted = add_lora(clip, self.settings.rank, job.settings.seed)
        self.text = TextClassifier(
            clip, target.phrases(job), job.settings.clip.prompt, self.start, False
        )
        parameters = lora_parameters(clip)
        # The fewer of the classes a folder shows, the less it may move the towers.
        shown = 1 - target.absent(job).float().mean().item() if self.settings.target_weight else 1
        optimizer = torch.optim.Adam(parameters.values(), self.settings.learning_rate * shown)
        self.trainer = Trainer(optimizer, warm_cosine, parameters, clip.compute, out)

    def train(self, sets: Sequence[AuxiliarySet]) -> None:
        """Go through `sets` in order of α, with the target images alongside in every epoch."""
        rows = self.target.firsts[~self.target.held_out[self.target.firsts]]
        rows = rows if self.settings.target_weight else rows[:0]
        self.features.prepare(list({p.digest: p for one in sets for p in one.pictures}.values()))
        epochs = max(self.settings.epochs, len(sets))
        for epoch, random in self.trainer.epochs(epochs, self.job.settings.seed, "Tuning CLIP"):
            current = sets[epoch * len(sets) // epochs] if sets else AuxiliarySet(0, [], [])
            self._epoch(rows, current, random)

    def head(self) -> nn.Linear:
        return linear_head(self.clip.scale * self.text(), self.bias)

    def _epoch(self, rows: Tensor, current: AuxiliarySet, random: np.random.Generator) -> None:
        labels = torch.tensor(current.labels, dtype=torch.long)
        steps = math.ceil(max(len(rows), len(labels)) / self.settings.batch_size)
        if not steps:
            return
        shares = torch.bincount(labels, minlength=len(self.bias)) / max(1, len(labels))
        batches = [
            shuffled_batches(one, steps, random) for one in (rows, torch.arange(len(labels)))
        ]
        for step, (own, retrieved) in enumerate(zip(*batches, strict=True)):
            pictures = [self.job.sample[row] for row in own]
            pictures += [current.pictures[at] for at in retrieved]
            wanted = torch.cat(
                [self.target.beliefs[own], F.one_hot(labels[retrieved], len(shares))]
            )
            logits, classes = self._logits(pictures, wanted, random)
            wanted, terms = wanted[:, classes].to(logits.device), {}
            if count := len(own):
                terms["target"] = self._target_loss(logits[:count], wanted[:count], classes)
            if len(retrieved):
                terms["auxiliary"] = self._auxiliary_loss(
                    logits[count:], wanted[count:].argmax(1), shares[classes]
                )
            self.trainer.step(torch.stack(list(terms.values())).sum(), terms, step / steps)

    def _logits(
        self, pictures: Sequence[Picture], wanted: Tensor, random: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Logits [B, K] of the classes [K] in play: the `wanted` [B, C] and their rivals."""
        hidden = self.features.hidden(pictures, random if self.settings.augment else None)
        if self.clip.depth:
            hidden = drop_patches(hidden, self.settings.token_share, random)
        with self.clip.compute.autocast():
            embeddings = self.clip.scale * self.clip.tail(hidden)
        rivals = (embeddings.detach().cpu() @ self.start.T).softmax(1)
        # However many rivals there are, they weigh less in all than one image's label.
        classes = classes_in_play(wanted + rivals / (len(rivals) + 1), per_image=2)
        return embeddings @ self.text(classes).T, classes

    def _target_loss(self, logits: Tensor, beliefs: Tensor, classes: Tensor) -> Tensor:
        """Self-training on the refined labels, with information maximisation.

        The prior is added to the logits here, so the model itself need not learn it.
        """
        prior = F.normalize(self.target.prior[classes], p=1, dim=0).to(logits.device)
        logits = logits + self.bias[classes] + (prior + 0.01 / len(prior)).log()
        information = INFORMATION_WEIGHT * information_maximisation(logits, prior)
        return self.settings.target_weight * (F.cross_entropy(logits, beliefs) + information)

    def _auxiliary_loss(self, logits: Tensor, labels: Tensor, shares: Tensor) -> Tensor:
        """GCE. Adding the set's log `shares` keeps it from pushing down classes that it lacks."""
        logits = logits + (shares.to(logits.device) + TINY).log()
        return generalised_cross_entropy(logits, labels, self.settings.gce_q)

    def _starting_head(self) -> tuple[Tensor, Tensor, Tensor]:
        """Class vectors and biases that suit the target, if it has a say; and its plain logits."""
        settings, clip, phrases = self.job.settings, self.clip, self.target.phrases(self.job)
        embeddings = self.features.embeddings(self.job.sample)
        vectors = clip.class_vectors(phrases, [settings.clip.prompt])
        plain, bias = clip.scale * embeddings @ vectors.T, torch.zeros(len(phrases))
        if self.settings.target_weight and settings.refine.enabled:
            vectors = fitted_vectors(clip, phrases, embeddings, settings)
            bias = class_bias(clip.scale * embeddings[self.target.firsts] @ vectors.T)
        return vectors, bias.to(clip.compute.device), plain


def _finish_head(job: Job, target: Labels, origin: Tensor, out: Path) -> None:
    """Fit the exported model's head: first without the held-out images, to predict them."""
    model = load_classifier(out / "clip", job.settings)
    embeddings, start, settings = model.embeddings(job.sample), model.head, job.settings.finetune
    labels, absent = target.beliefs.argmax(1), target.absent(job)
    stiffness = STIFFNESS + ABSENT_STIFFNESS * absent.float().mean().item()

    def fitted(rows: Tensor) -> nn.Linear:
        if not (settings.fit_head and settings.target_weight):
            return start
        weighted = (target.beliefs * target.shares[:, None])[rows]
        head = fit_head(start, embeddings[rows], weighted, stiffness)
        return spare_absent(start, head, embeddings[rows], labels[rows], absent, origin[rows])

    model.head = fitted(~target.held_out)
    save_file({"logits": model.logits(embeddings)[target.held_out]}, out / HELD_OUT_FILE)
    model.head = fitted(torch.ones_like(target.held_out))
    save_classifier(model, out / "clip")
