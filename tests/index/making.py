"""Small pools in each published layout."""

import io
import itertools
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

ADJECTIVES = "red old tiny wet loud flat warm dark soft wild".split()  # noqa: SIM905
NOUNS = "bike mug desk lamp horse house phone chair river cloud".split()  # noqa: SIM905
PLACES = "here outside tonight underwater indoors upstairs".split()  # noqa: SIM905
CAPTIONS = [" ".join(words[::-1]) for words in itertools.product(PLACES, NOUNS, ADJECTIVES)]


def picture(seed, size=(48, 40), kind="PNG"):
    pixels = np.random.default_rng(seed).integers(256, size=(4, 5, 3), dtype=np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC).save(buffer, kind)
    return buffer.getvalue()


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            data = json.dumps(content).encode() if isinstance(content, dict) else content
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))


def write_shard(path, numbers):
    """Sample n has `picture(n)` and `CAPTIONS[n]`."""
    members = {}
    for n in numbers:
        members |= {f"{n:05}.png": picture(n), f"{n:05}.txt": CAPTIONS[n].encode()}
    write_tar(path, members)


def url_of(number):
    return f"https://images.example/{number}.jpg"


def write_parquet(path, /, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def write_numbered(folder, part, numbers, embed, roles=("text_emb", "img_emb"), **columns):
    """A part of clip-retrieval's layout. Row n's image embedding is minus its caption's."""
    captions = [CAPTIONS[n] for n in numbers]
    table = folder / "metadata" / f"metadata_{part}.parquet"
    write_parquet(table, url=[url_of(n) for n in numbers], caption=captions, **columns)
    for role in roles:
        (folder / role).mkdir(exist_ok=True)
        vectors = embed(captions) * (1 if role == "text_emb" else -1)
        np.save(folder / role / f"{role}_{part}.npy", vectors.astype(np.float16))
