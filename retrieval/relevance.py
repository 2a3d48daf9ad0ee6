"""Ours: the relevance filter, by which a class that the pool lacks gets few images or none.

T2T returns K rows whatever the pool holds, and the concept filter's softmax gives each of them to
one of the task's classes, however unrelated it is. These checks compare with what lies outside the
classes. None depends on α.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from itertools import compress

from ..core.classes import Classes
from ..core.clip import Clip
from .candidates import Candidate, embeddings_of

log = logging.getLogger(__name__)

MEDIA = ("a photo of a {}.", "a drawing of a {}.", "an icon of a {}.", "an image of {}.")
"""Several media, so that style is left to the style filter."""
ANYTHING = ("thing", "object")
NAME_MARGIN = 0.025
CAPTION_MARGIN = 0.01
"""Both are differences of cosines, chosen on OpenAI's ViT-B/32."""
MIN_LIFT = 2


def relevance_filter(
    candidates: Sequence[Sequence[Candidate]], classes: Classes, clip: Clip
) -> list[set[str]]:
    """Per class, the ids of those `candidates` that really show it."""
    vectors = clip.class_vectors([*classes.phrases, ANYTHING], MEDIA)
    directions = vectors[:-1] - vectors[-1]
    distinct = {one.hit.id: one.embedding for row in candidates for one in row}
    best = {name: (directions @ image).max(0) for name, image in distinct.items()}
    shown = {name: int(label) for name, (fit, label) in best.items() if fit > NAME_MARGIN}
    if not captions_inform([[one.hit.id for one in row] for row in candidates], shown):
        log.warning("The pool's captions do not tell which images show the classes: none is used.")
        return [set() for _ in candidates]
    fitting = [
        [one for one in row if one.embedding @ direction > NAME_MARGIN]
        for row, direction in zip(candidates, directions, strict=True)
    ]
    return [
        {one.hit.id for one in row} - _captioned_as_others(row, phrases, clip)
        for row, phrases in zip(fitting, classes.phrases, strict=True)
    ]


def captions_inform(retrieved: Sequence[Sequence[str]], shown: dict[str, int]) -> bool:
    """Whether images of a class turn up among its own hits more than among other classes' hits.

    They do not if captions and images have come apart, as when a pool's rows are misaligned.
    `retrieved` holds each class's ids, and `shown` the class that CLIP sees in an image, if any.
    """
    everything, totals = len({name for row in retrieved for name in row}), Counter(shown.values())
    found = by_chance = 0.0
    for label, row in enumerate(retrieved):
        inside = sum(shown.get(name) == label for name in row)
        found += inside
        by_chance += len(row) * (totals[label] - inside) / max(1, everything - len(row))
    return found >= MIN_LIFT * by_chance


def _captioned_as_others(row: Sequence[Candidate], phrases: Sequence[str], clip: Clip) -> set[str]:
    """Look-alikes, such as a camel among horses: the caption names something that fits better.

    A caption with a word of the class is spared, since a full description always fits better.
    """
    words = " ".join(phrases).casefold().split()
    doubted = [one for one in row if not any(word in one.caption.casefold() for word in words)]
    if not doubted:
        return set()
    images = embeddings_of(doubted)
    texts = clip.embed_texts([*phrases, *(one.caption for one in doubted)])
    as_class = (images @ texts[: len(phrases)].T).amax(1)
    as_caption = (images * texts[len(phrases) :]).sum(1)
    return {one.hit.id for one in compress(doubted, as_caption - as_class > CAPTION_MARGIN)}
