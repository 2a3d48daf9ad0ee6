"""The refined labels of the target images, which fine-tuning and distillation both learn from."""

from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..core.clip import Clip, load_clip
from ..core.features import Features
from ..core.graph import View, group_copies, group_means, joint_space
from ..core.job import Job
from ..core.refine import refine_labels
from ..core.storage import write_json
from ..core.survey import fitted_vectors
from .model_store import load_classifier
from .starts import blank_student, graph_backbone
from .teachers import Panel, reads_names, weigh_teachers

CLIP_VIEW, STUDENT_VIEW, EXTRA_VIEW = 1.0, 0.7, 1.4
"""Each encoder's weight in the graph."""
NAMELESS = ("thing", "object")


@dataclass(frozen=True)
class Labels:
    """Model-made labels. Rows are those of `job.sample`."""

    beliefs: Tensor
    """Class probabilities [N, C]."""
    groups: Tensor
    """A number [N] that near-copies share."""
    held_out: Tensor
    """Which images [N] stay out of training until the candidates have been compared."""
    prior: Tensor
    """The estimated class shares [C]; uniform without refinement, as the papers assume."""
    teacher_weights: Tensor
    """CLIP's, then each source model's."""

    @property
    def shares(self) -> Tensor:
        """Weights [N] under which a group of near-copies counts as one image."""
        return 1 / torch.bincount(self.groups)[self.groups]

    @property
    def firsts(self) -> Tensor:
        """The row [G] of one image from each group."""
        return torch.from_numpy(np.unique(self.groups.numpy(), return_index=True)[1])

    def best_source(self, job: Job) -> Path | None:
        """The source model with the most evidence for it."""
        return job.source_models[self.teacher_weights[1:].argmax()] if job.source_models else None


def read_labels(folder: Path) -> Labels:
    return Labels(**load_file(folder / "labels.safetensors"))


def label_target(job: Job, auxiliary: Path | None, out: Path) -> None:
    """Weigh the teachers, refine their labels over the graph, and set images aside."""
    clip_logits, nameless, embeddings = _ask_clip(job, load_clip(job.settings), auxiliary)
    if job.settings.refine.enabled:
        beliefs, groups, panel = _refine(job, clip_logits, nameless, embeddings)
        prior = group_means(beliefs, groups).mean(0)
    else:
        beliefs, groups = clip_logits.softmax(1), torch.arange(len(embeddings))
        panel = Panel(1.0, [1.0] * len(job.source_models), [])
        prior = torch.full([len(job.classes)], 1 / len(job.classes))
    held_out = hold_out(
        group_means(beliefs, groups).argmax(1), job.settings.refine.holdout, job.settings.seed
    )[groups]
    labels = Labels(beliefs, groups, held_out, prior, torch.tensor([panel.clip, *panel.sources]))
    save_file(
        {f.name: getattr(labels, f.name).contiguous() for f in fields(labels)},
        out / "labels.safetensors",
    )
    teachers = {f"source model {number}": weight for number, weight in enumerate(panel.sources, 1)}
    summary = {
        "prior": dict(zip(job.classes.labels, prior.tolist(), strict=True)),
        "teachers": {"CLIP": panel.clip, **teachers},
        "notes": panel.notes,
    }
    write_json(out / "summary.json", summary)


def hold_out(labels: Tensor, share: float, seed: int) -> Tensor:
    """A random `share` of each class in `labels` [N], as a mask that never takes a whole class."""
    order = torch.from_numpy(np.random.default_rng(seed).permutation(len(labels)))
    order = order[labels[order].argsort(stable=True)]
    chosen = (torch.arange(len(labels) + 1) * share).floor().diff() > 0
    mask = torch.zeros(len(labels), dtype=torch.bool)
    mask[order] = chosen
    return mask & (torch.bincount(labels)[labels] > 1)


def _ask_clip(job: Job, clip: Clip, auxiliary: Path | None) -> tuple[Tensor, Tensor, Tensor]:
    """CLIP's logits [N, C], its logit [N] for a prompt that names nothing, and the embeddings."""
    embeddings = Features(clip, "Embedding the target with CLIP").embeddings(job.sample)
    vectors = fitted_vectors(clip, [*job.classes.phrases], embeddings, job.settings)
    nameless = clip.class_vectors([NAMELESS], [job.settings.clip.prompt])[0]
    return clip.scale * embeddings @ vectors.T, clip.scale * embeddings @ nameless, embeddings


def _refine(
    job: Job, clip_logits: Tensor, nameless: Tensor, embeddings: Tensor
) -> tuple[Tensor, Tensor, Panel]:
    views, source_logits = _other_views(job)
    views.append((embeddings, CLIP_VIEW))
    groups = group_copies(joint_space(views))
    points = joint_space([(group_means(view, groups), weight) for view, weight in views])
    readable = reads_names(clip_logits, nameless)
    clip_logits, *sources = (group_means(one, groups) for one in (clip_logits, *source_logits))
    panel = weigh_teachers(clip_logits, readable, sources, points)
    beliefs = refine_labels(panel.logits(clip_logits, sources), points, job.settings.refine)
    return beliefs[groups], groups, panel


def _other_views(job: Job) -> tuple[list[View], list[Tensor]]:
    """The views besides CLIP's, and each source model's logits."""
    settings, views, logits = job.settings, [], []
    for folder in job.source_models:
        source = load_classifier(folder, settings, training=True)
        embeddings = source.embeddings(job.sample)
        views.append((embeddings, STUDENT_VIEW / len(job.source_models) ** 0.5))
        logits.append(source.logits(embeddings))
    if not views:
        student = blank_student(job.classes.labels, settings)
        views.append((student.embeddings(job.sample), STUDENT_VIEW))
    if settings.refine.backbone != "none":
        features = Features(graph_backbone(settings), "Embedding the target for the graph")
        views.append((features.embeddings(job.sample), EXTRA_VIEW))
    return views, logits
