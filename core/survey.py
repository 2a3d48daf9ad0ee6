"""What CLIP alone makes of the target images."""

from torch import Tensor

from .clip import Clip
from .features import Features
from .job import Job


def refined_zero_shot(job: Job, clip: Clip) -> Tensor:
    """Class probabilities [N, C] of `job.sample`."""
    vectors = clip.class_vectors(job.classes.phrases, [job.settings.clip.prompt])
    return (clip.scale * Features(clip).embeddings(job.sample) @ vectors.T).softmax(1)
