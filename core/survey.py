"""What CLIP alone makes of the target images."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .clip import Clip
from .features import Features
from .graph import group_copies, group_means, joint_space
from .job import Job
from .prior import background
from .refine import refine_labels, trust_in_folder
from .settings import Settings

STYLE_PROMPTS = (
    "a close-up photo of a {}.",
    "a product photo of a {}.",
    "a blurry photo of a {}.",
    "a drawing of a {}.",
    "a sketch of a {}.",
    "a painting of a {}.",
    "an icon of a {}.",
    "a satellite photo of {}.",
    "an aerial view of {}.",
    "a 3d render of a {}.",
    "a cartoon {}.",
    "a black and white photo of a {}.",
    "a low resolution photo of a {}.",
    "an image of {}.",
    "a photo of the small {}.",
    "a photo of the large {}.",
)
DEBIAS = 0.9
"""The share of each class's `background` logit that is taken off, in a large folder."""
TEACHER_SCALE = 1.5


def fitted_vectors(
    clip: Clip, phrases: Sequence[Sequence[str]], embeddings: Tensor, settings: Settings
) -> Tensor:
    """Class vectors [C, D]: half the mean over all prompts, half over those that fit the images."""
    prompts = [settings.clip.prompt, *(STYLE_PROMPTS if settings.refine.enabled else ())]
    vectors = F.normalize(clip.prompt_vectors(phrases, prompts), dim=2)
    fits = torch.stack([(embeddings @ one.T).amax(1).mean() for one in vectors])
    fitting = torch.einsum("p,pcd->cd", (clip.scale * fits).softmax(0), vectors)
    return F.normalize(F.normalize(vectors.mean(0), dim=1) + F.normalize(fitting, dim=1), dim=1)


def class_bias(logits: Tensor) -> Tensor:
    """What to add [C] to CLIP's logits [N, C] to undo its liking for some names over others."""
    return -DEBIAS * trust_in_folder(logits) * background(logits)


def as_teacher(logits: Tensor) -> tuple[Tensor, Tensor]:
    """CLIP's logits and their correction, as `refine_labels` takes them."""
    return TEACHER_SCALE * logits, TEACHER_SCALE * class_bias(logits)


def refined_zero_shot(job: Job, clip: Clip) -> Tensor:
    """Class probabilities [N, C] of `job.sample`, with no model but CLIP."""
    embeddings = Features(clip, "Embedding the target with CLIP").embeddings(job.sample)
    vectors = fitted_vectors(clip, job.classes.phrases, embeddings, job.settings)
    if not job.settings.refine.enabled:
        return (clip.scale * embeddings @ vectors.T).softmax(1)
    groups = group_copies(joint_space([(embeddings, 1.0)]))
    means = group_means(embeddings, groups)
    teacher = as_teacher(clip.scale * means @ vectors.T)
    return refine_labels(*teacher, joint_space([(means, 1.0)]), job.settings.refine)[groups]
