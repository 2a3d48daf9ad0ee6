"""Build a pool's index, doing only what earlier builds have not."""

from pathlib import Path

import numpy as np
from filelock import FileLock

from ..core.progress import track
from ..core.settings import Settings
from ..core.storage import home, key_of, replacing, write_json
from .pools import open_pool
from .rows import open_rows, write_rows


def build_index(pool: str, settings: Settings) -> Path:
    """The folder of the index of `pool` as it stands now."""
    found = open_pool(pool)
    root = (
        home() / "indexes" / key_of(found.location, settings.clip.model, settings.clip.pretrained)
    )
    index = root / found.key
    index.mkdir(parents=True, exist_ok=True)
    with FileLock(root / "lock"):
        if not (index / "index.json").exists():
            from ..core.clip import load_clip

            clip = load_clip(settings)
            for part in track(found.parts, "Indexing captions", len(found.parts)):
                if not (root / f"{part.key}.npy").exists():
                    with replacing(root / f"{part.key}.arrow") as path:
                        write_rows(part, path, settings.index.max_unsafe)
                    captions = open_rows(root / f"{part.key}.arrow")["caption"].fill_null("")
                    with replacing(root / f"{part.key}.npy") as path, path.open("wb") as file:
                        np.save(file, clip.embed_texts(captions.to_pylist()).half().numpy())
            parts = [[part.key, part.files[0].place] for part in found.parts]
            write_json(index / "index.json", {"format": 1, "parts": parts})
    return index
