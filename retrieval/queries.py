"""The directions in CLIP's space that the filters compare images with."""

from dataclasses import dataclass

from torch import Tensor

from ..core.clip import Clip
from ..core.features import Features
from ..core.job import Job
from ..core.survey import refined_zero_shot
from .filters import class_styles, stylised_queries

ONLY_TEXT = (
    "an image of only text.",
    "a word.",
    "a word on a plain background.",
    "a phrase written in large letters.",
    "a quote in plain letters.",
    "a text slide.",
)
PICTURES = ("a photo.", "a picture.", "a symbol.", "a photo of an object.")


@dataclass(frozen=True)
class Queries:
    """What is known of the classes and the target before any candidate is seen."""

    target: Tensor
    """The target images [N, D], and the class that each most likely is in `guesses` [N]."""
    guesses: Tensor
    stylised: dict[float, Tensor]
    """Q [C, D] at each α, rising."""
    text_direction: Tensor
    scale: float


def make_queries(job: Job, clip: Clip) -> Queries:
    target = Features(clip, "Embedding the target with CLIP").embeddings(job.sample)
    probabilities = refined_zero_shot(job, clip)
    texts = clip.class_vectors(job.classes.phrases, [job.settings.clip.prompt])
    styles = class_styles(target, probabilities)
    alphas = sorted(job.settings.retrieval.alphas)
    return Queries(
        target=target,
        guesses=probabilities.argmax(1),
        stylised={alpha: stylised_queries(texts, styles, alpha) for alpha in alphas},
        text_direction=text_direction(clip),
        scale=clip.scale,
    )


def text_direction(clip: Clip) -> Tensor:
    """The direction [D] from prompts for pictures to prompts for images of text alone."""
    return clip.embed_texts(ONLY_TEXT).mean(0) - clip.embed_texts(PICTURES).mean(0)
