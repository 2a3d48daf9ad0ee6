"""The refined labels of the target images, which fine-tuning and distillation both learn from."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..core.classes import UNKNOWN
from ..core.clip import Clip, load_clip
from ..core.features import Features
from ..core.graph import group_means
from ..core.job import Job
from ..core.storage import write_json
from ..core.survey import refined_zero_shot
from .consensus import Consensus, Evidence, find_consensus
from .foreign import VOCABULARY
from .model_store import load_classifier
from .starts import blank_student, graph_backbone
from .teachers import Panel

LABELS_FILE = "labels.safetensors"
HELD_OUT_FILE = "held_out.safetensors"
"""Where a training stage leaves its logits for the held-out images."""
ABSENT = 0.1
"""A class with less than this share of a typical class's images counts as absent."""


@dataclass(frozen=True)
class Labels:
    """Model-made labels. Rows are those of `job.sample`, and columns the models' outputs."""

    beliefs: Tensor
    """Probabilities [N, C + K] of the classes and, in an open set, of kinds of foreign image."""
    foreign: Tensor
    """Those kinds [K], as places in the vocabulary."""
    groups: Tensor
    """A number [N] that near-copies share."""
    held_out: Tensor
    """Which images [N] stay out of training until the candidates have been compared."""
    prior: Tensor
    """The estimated shares [C + K]; uniform without refinement, as the papers assume."""
    clip_weight: Tensor
    """How far CLIP is trusted as a teacher, from 0 to 1."""
    source_agreements: Tensor
    """How well each source model agrees with the beliefs."""

    @property
    def shares(self) -> Tensor:
        """Weights [N] under which a group of near-copies counts as one image."""
        return 1 / torch.bincount(self.groups)[self.groups]

    @property
    def firsts(self) -> Tensor:
        """The row [G] of one image from each group."""
        return torch.from_numpy(np.unique(self.groups.numpy(), return_index=True)[1])

    def outputs(self, job: Job) -> tuple[str, ...]:
        """The label of each column."""
        return job.classes.labels + (UNKNOWN,) * len(self.foreign)

    def phrases(self, job: Job) -> tuple[tuple[str, ...], ...]:
        """What CLIP reads for each column."""
        return job.classes.phrases + tuple((VOCABULARY[kind],) for kind in self.foreign)

    def absent(self, job: Job) -> Tensor:
        """A mask [C + K] of the user's classes that the folder hardly holds."""
        labels, columns = self.beliefs.argmax(1)[self.firsts], torch.arange(len(self.prior))
        counts = torch.bincount(labels, minlength=len(columns))
        return (counts < ABSENT * counts[labels].median()) & (columns < len(job.classes))

    def best_source(self, job: Job) -> Path | None:
        """The source model with the most evidence for it."""
        return job.source_models[self.source_agreements.argmax()] if job.source_models else None


def read_labels(folder: Path) -> Labels:
    return Labels(**load_file(folder / LABELS_FILE))


def label_target(job: Job, out: Path) -> None:
    """Weigh the teachers, refine their labels over the graph, and set images aside."""
    refine = job.settings.refine
    evidence = _gather_evidence(job) if refine.enabled else {}
    clip = load_clip(job.settings)
    evidence["clip"] = Features(clip, "Embedding the target with CLIP").embeddings(job.sample)
    if refine.enabled:
        found = find_consensus(evidence, clip, job.classes, job.settings)
    else:
        found = _unrefined(job, clip)
    merged, panel = group_means(found.beliefs, found.groups), found.panel
    prior = merged.mean(0) if refine.enabled else torch.ones(len(job.classes)) / len(job.classes)
    held_out = hold_out(merged.argmax(1), refine.holdout, job.settings.seed)[found.groups]
    merits = torch.tensor(panel.clip), torch.tensor(found.source_agreements)
    labels = Labels(found.beliefs, found.foreign, found.groups, held_out, prior, *merits)
    save_file(vars(labels), out / LABELS_FILE)
    sources = {f"source model {number}": weight for number, weight in enumerate(panel.sources, 1)}
    summary = {
        "prior": dict(zip(job.classes.labels, prior.tolist(), strict=False)),
        "teachers": {"CLIP": panel.clip, **sources},
        "target_mean": F.normalize(evidence["clip"].mean(0), dim=0).tolist(),
        "notes": panel.notes,
    }
    write_json(out / "summary.json", summary)


def hold_out(labels: Tensor, share: float, seed: int) -> Tensor:
    """A random `share` of each class in `labels` [N], as a mask that never takes a whole class."""
    order = torch.from_numpy(np.random.default_rng(seed).permutation(len(labels)))
    order = order[labels[order].argsort(stable=True)]
    mask = torch.zeros(len(labels), dtype=torch.bool)
    mask[order] = (torch.arange(len(labels) + 1) * share).floor().diff() > 0
    return mask & (torch.bincount(labels)[labels] > 1)


def _unrefined(job: Job, clip: Clip) -> Consensus:
    beliefs = refined_zero_shot(job, clip)
    panel = Panel(1.0, [1.0] * len(job.source_models), [])
    return Consensus(beliefs, torch.arange(len(beliefs)), torch.arange(0), panel, panel.sources)


def _gather_evidence(job: Job) -> Evidence:
    """Everything but CLIP's, with one model in memory at a time."""
    settings, evidence = job.settings, {}
    for number, folder in enumerate(job.source_models):
        source = load_classifier(folder, settings, training=True)
        evidence[f"student/{number:03}"] = embeddings = source.embeddings(job.sample)
        evidence[f"source/{number:03}"] = source.logits(embeddings)
    if not evidence:
        evidence["student"] = blank_student(job.classes.labels, settings).embeddings(job.sample)
    if settings.refine.backbone != "none":
        features = Features(graph_backbone(settings), "Embedding the target for the graph")
        evidence["extra"] = features.embeddings(job.sample)
    return evidence
