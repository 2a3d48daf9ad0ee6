"""Ours: drop copies, and near-copies of target images, which would be trained on under a guess.

Embeddings alone cannot tell a copy: recompressing a photo can take its cosine down to 0.9, and
different line drawings of one thing often exceed 0.97. So they name suspects, and pixels decide.
"""

from collections.abc import Iterator, Sequence
from itertools import compress
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..core.scan import Picture
from .candidates import Candidate, embeddings_of

SUSPECT_COSINE = 0.88
SUSPECTS = 5
SAME_PIXELS = 0.98
SIDE = 16

_patterns: WeakKeyDictionary[Picture, Tensor] = WeakKeyDictionary()


def duplicate_filter(
    candidates: Sequence[Candidate], target: Sequence[Picture], target_embeddings: Tensor
) -> Iterator[Candidate]:
    """The `candidates` that copy neither an earlier one nor a `target` image.

    Pixels are compared only for as many as the caller takes.
    """
    if not candidates:
        return
    images, pictures = embeddings_of(candidates), [one.fetched for one in candidates]
    earlier = _suspects((images @ images.T).tril(-1), pictures)
    in_target = _suspects(images @ target_embeddings.T, target)
    for one, *suspects in zip(candidates, earlier, in_target, strict=True):
        if not any(_same(one.fetched, other) for group in suspects for other in group):
            yield one


def _suspects(cosines: Tensor, pictures: Sequence[Picture]) -> list[list[Picture]]:
    nearest = cosines.topk(min(SUSPECTS, len(pictures)))
    rows = zip(nearest.indices.tolist(), (nearest.values > SUSPECT_COSINE).tolist(), strict=True)
    return [[pictures[at] for at in compress(row, close)] for row, close in rows]


def _same(one: Picture, other: Picture) -> bool:
    return one.digest == other.digest or bool(_pattern(one) @ _pattern(other) > SAME_PIXELS)


def _pattern(picture: Picture) -> Tensor:
    """A tiny version of the image, scaled so that a dot product is a correlation."""
    if (pattern := _patterns.get(picture)) is None:
        small = picture.image().resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        pixels = torch.from_numpy(np.array(small, np.float32))
        pattern = _patterns[picture] = F.normalize((pixels - pixels.mean((0, 1))).flatten(), dim=0)
    return pattern
