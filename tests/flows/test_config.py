import re
from pathlib import Path

import pytest

from domainbridge.api import UserError
from domainbridge.flows.config import Config

DOMAIN = "[domains.cam]\nimages = 'my images\\\\today'\nclasses = 'classes.txt'\nout = 'runs/cam'\n"


def load(tmp_path, text):
    (tmp_path / "domainbridge.toml").write_bytes(text.encode())
    return Config(tmp_path / "domainbridge.toml")


def test_paths_start_from_the_file_and_settings_are_layered(tmp_path):
    (tmp_path / "classes.txt").write_text("cat\ndog\n")
    shared = "[settings]\nseed = 1\nmax_images = 5\nclip.model = 'local-dir:clip'\n"
    own = "[domains.cam.settings]\nseed = 2\n'retrieval.k' = 7\n"
    text = "\ufeff" + f"[pool]\nsource = '.\\pool'\n{shared}{DOMAIN}{own}".replace("\n", "\r\n")
    request = load(tmp_path, text).request("cam", {"retrieval.k": 8})
    assert (request.images, request.pool) == (tmp_path / "my images/today", str(tmp_path / "pool"))
    assert request.classes.labels == ("cat", "dog")
    settings = request.settings
    assert (settings.seed, settings.max_images, settings.retrieval.k) == (2, 5, 8)
    assert settings.clip.model == f"local-dir:{tmp_path / 'clip'}"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (DOMAIN.replace("images =", "image ="), "domains.cam.image: unknown key"),
        (DOMAIN + "timezone = 'Mars'", "timezone"),
        (DOMAIN + "settings.sed = 1", "domain cam: .* did you mean seed"),
        (DOMAIN + "scheduled_flow = 'build-aux'", r"add a \[pool\]"),
        (DOMAIN + DOMAIN.replace(".cam]", ".other]"), "share an `out`"),
        (DOMAIN.replace(".cam]", ".all]"), "cannot be called all"),
        (DOMAIN.replace(".cam]", ".'a/b']"), "a/b"),
        (DOMAIN.replace("'runs/cam'", r'"runs\fall"'), "control character: .* backslash"),
        (DOMAIN.replace("'runs/cam'", r'"runs\cam"'), "line 4.* backslash"),
        (DOMAIN.replace("'runs/cam'", "“runs/cam”"), "line 4.* left double quotation mark"),
        ("jobs =\xa02", "line 1.* no-break space"),
        ("[pool]\nsource = ''", "pool.source"),
        ("[domains", "not valid TOML"),
    ],
)
def test_mistakes_are_named(tmp_path, text, said):
    with pytest.raises(UserError, match=said):
        load(tmp_path, text)


def test_the_manuals_example_loads(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/operating.md").read_text()
    config = load(tmp_path, re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1])
    settings = config.request("sketch", {}).settings
    assert (settings.clip.prompt, settings.retrieval.per_class) == ("a sketch of a {}.", 50)
