"""The per-image feature store: whatever is frozen runs once per image."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple

import numpy as np
import torch
from torch import Tensor

from .backbone import Backbone
from .progress import track
from .scan import Picture
from .shelf import Shelf
from .storage import key_of

FORMAT = 1
"""Part of every key. Raise it when decoding, preprocessing or an encoder's arithmetic changes."""


class Features:
    """A backbone's outputs, keyed by image content, weights, cut point and preprocessing.

    Entries are disposable: one that is missing or damaged is computed again.
    """

    def __init__(self, backbone: Backbone, description: str = "Embedding images") -> None:
        self.backbone = backbone
        self.description = description
        compute = backbone.compute
        arithmetic = (compute.device.type, str(compute.dtype))
        self._key = key_of(FORMAT, astuple(backbone.preprocess), arithmetic, backbone.trunk_key())
        self._hidden = Shelf(f"trunk-{self._key}")

    def embeddings(self, pictures: Sequence[Picture], keep_trunk: bool = True) -> Tensor:
        """Float32 embeddings [N, D] on the CPU, from the tail as it stands now.

        The trunk's output is far larger, and worth keeping only for images that may be trained on.
        """
        shelf = Shelf(f"embedding-{key_of(self._key, self.backbone.tail_key())}")
        found = {picture.digest: shelf.get(picture.digest) for picture in pictures}
        missing = list({p.digest: p for p in pictures if found[p.digest] is None}.values())
        for batch in self._batches(missing):
            rows = self.backbone.run_tail(self._trunk_outputs(batch, keep_trunk)).numpy()
            for picture, row in zip(batch, rows, strict=True):
                shelf.put(picture.digest, row)
                found[picture.digest] = row
        return _stack([found[picture.digest] for picture in pictures]).float()

    def prepare(self, pictures: Sequence[Picture]) -> None:
        """Run the trunk ahead of training, in full batches."""
        if self.backbone.depth:
            for batch in self._batches([p for p in pictures if not self._hidden.has(p.digest)]):
                self._trunk_outputs(batch)

    def hidden(
        self, pictures: Sequence[Picture], views: np.random.Generator | None = None
    ) -> Tensor:
        """The tail's input for one training batch, on the device.

        With `views`, each image is cropped and flipped at random, and nothing is cached.
        """
        backbone = self.backbone
        if views is not None or backbone.depth is None:
            with torch.no_grad(), backbone.compute.autocast():
                return backbone.trunk(backbone.normalise(self._crops(pictures, views))).float()
        outputs = self._trunk_outputs(pictures) if backbone.depth else self.embeddings(pictures)
        return outputs.to(backbone.compute.device).float()

    def _trunk_outputs(self, pictures: Sequence[Picture], keep: bool = True) -> Tensor:
        if not self.backbone.depth:  # The output is the embedding or the pixels: not worth a copy.
            return self.backbone.run_trunk(self._crops(pictures))
        rows = [self._hidden.get(picture.digest) for picture in pictures]
        if missing := [at for at, row in enumerate(rows) if row is None]:
            computed = self.backbone.run_trunk(self._crops([pictures[at] for at in missing]))
            for at, row in zip(missing, computed.numpy(), strict=True):
                if keep:
                    self._hidden.put(pictures[at].digest, row)
                rows[at] = row
        return _stack(rows)

    def _crops(
        self, pictures: Sequence[Picture], views: np.random.Generator | None = None
    ) -> list[np.ndarray]:
        preprocess = self.backbone.preprocess

        def crop(picture: Picture, view: np.random.Generator | None) -> np.ndarray:
            return preprocess.crop(picture.image(preprocess.decode_side), view)

        each = views.spawn(len(pictures)) if views else [None] * len(pictures)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return list(pool.map(crop, pictures, each))

    def _batches(self, pictures: Sequence[Picture]) -> Iterator[Sequence[Picture]]:
        size = self.backbone.compute.batch_size
        starts = range(0, len(pictures), size)
        for start in track(starts, self.description, len(starts)):
            yield pictures[start : start + size]


def _stack(rows: Sequence[np.ndarray | None]) -> Tensor:
    present = [row for row in rows if row is not None]
    return torch.from_numpy(np.stack(present)) if rows else torch.empty(0, 0)
