import uuid

import fsspec
import pytest

from domainbridge.core.clip import Clip, load_clip
from domainbridge.core.settings import resolve_settings
from domainbridge.index.build import build_index
from domainbridge.index.search import search_index


@pytest.fixture(scope="session")
def configure(tiny):
    """`configure(exact_rows=0)` gives the tiny settings with those `index` keys."""
    return lambda **index: resolve_settings(tiny, {"precision": "float32", "index": index})


@pytest.fixture(scope="session")
def clip(configure):
    return load_clip(configure())


@pytest.fixture(scope="session")
def embed(clip):
    return lambda texts: clip.embed_texts(texts).numpy()


@pytest.fixture
def find(configure, clip):
    """Index a pool and return the hits for one text."""

    def find(pool, text, k=1000, **index):
        settings = configure(**index)
        return search_index(build_index(str(pool), settings), [text], k, settings, clip)[0]

    return find


@pytest.fixture
def embedded(monkeypatch):
    """Every text that reaches a text encoder."""
    texts, plain = [], Clip.embed_texts
    monkeypatch.setattr(Clip, "embed_texts", lambda self, t: texts.extend(t) or plain(self, t))
    return texts


@pytest.fixture
def upload():
    """Copy a folder to fsspec's in-memory file system, and return its URL."""
    system, top = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"

    def upload(folder):
        for path in folder.rglob("*.*"):
            system.pipe(f"{top}/{path.relative_to(folder)}", path.read_bytes())
        return top

    return upload
