"""The text encoder that an index belongs to, which need not be the run's CLIP."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..core.settings import Settings
from ..core.storage import key_of
from .files import local_stamp

if TYPE_CHECKING:
    from ..core.clip import Clip

PUBLISHED = {512: "ViT-B-32-quickgelu", 768: "ViT-L-14-quickgelu"}
"""The OpenAI models behind the public pools' embeddings, by width."""


@dataclass(frozen=True)
class Encoder:
    """An open_clip model; weights in a local file are also known by their `stamp`."""

    model: str
    pretrained: str
    stamp: str

    @classmethod
    def named(cls, model: str, pretrained: str) -> "Encoder":
        if ":" in model:
            pretrained = ""
        if model.startswith("local-dir:"):
            folder = Path(model.removeprefix("local-dir:")).resolve()
            stamps = [local_stamp(path) for path in sorted(folder.glob("open_clip*"))]
            return cls(f"local-dir:{folder}", "", key_of(stamps))
        if Path(pretrained).is_file():
            return cls(model, str(Path(pretrained).resolve()), local_stamp(Path(pretrained)))
        # A tag decides the activation, so both spellings of a name are one model.
        return cls(model.removesuffix("-quickgelu"), pretrained, "")

    @classmethod
    def of_run(cls, settings: Settings) -> "Encoder":
        return cls.named(settings.clip.model, settings.clip.pretrained)

    @classmethod
    def choose(cls, settings: Settings, published_width: int | None = None) -> "Encoder":
        if settings.index.model:
            return cls.named(settings.index.model, settings.index.pretrained)
        if published_width in PUBLISHED:
            return cls.named(PUBLISHED[published_width], "openai")
        return cls.of_run(settings)

    def __str__(self) -> str:
        return f"{self.model} {self.pretrained}".strip()

    def embed(
        self, texts: Sequence[str], settings: Settings, clip: "Clip | None" = None
    ) -> np.ndarray:
        """Unit vectors [N, D]. `clip` is the run's, and is used if it is this encoder."""
        if clip is None or self != Encoder.of_run(settings):
            clip = _load(self, settings.device, settings.precision)
        distinct = {text: at for at, text in enumerate(dict.fromkeys(texts))}
        return clip.embed_texts(list(distinct)).numpy()[[distinct[text] for text in texts]]


def release_encoder() -> None:
    """Free the model that was kept from one part or batch to the next."""
    _load.cache_clear()


@lru_cache(maxsize=1)
def _load(encoder: Encoder, device: str, precision: str) -> "Clip":
    from ..core.clip import load_clip

    clip = {"model": encoder.model, "pretrained": encoder.pretrained}
    return load_clip(
        Settings.model_validate({"clip": clip, "device": device, "precision": precision})
    )
