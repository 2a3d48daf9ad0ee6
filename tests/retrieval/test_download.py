"""Fetching through real img2dataset, from a server on loopback."""

import io
import pickle
import socket
import time

import numpy as np
import pytest
from PIL import Image

from domainbridge.core.errors import UserError
from domainbridge.core.images import decode
from domainbridge.core.settings import resolve_settings
from domainbridge.core.settings.pool import DownloadSettings
from domainbridge.core.sources import ImageFile
from domainbridge.index.hits import Hit
from domainbridge.index.spread import spreading
from domainbridge.retrieval.download import fetch
from domainbridge.retrieval.download_guard import Failure
from domainbridge.retrieval.download_image import as_stored
from domainbridge.retrieval.download_memory import FIRST_WAIT, OUTAGE_LINKS, Memory
from tests.index.making import picture
from tests.retrieval.servers import serving

pytestmark = pytest.mark.usefixtures("fresh_home")


def hits_for(urls):
    return [Hit(f"id{n}", f"a thing{n}", 1.0, url, url=url) for n, url in enumerate(urls)]


def test_each_failure_has_its_cause_and_only_passing_ones_are_retried(tmp_path, monkeypatch):
    (tmp_path / "a.png").write_bytes(picture(9))
    good = ["image/1", "redirect//image/2", "robots/otherbot: noai", "image/1 again"]
    bad = ["image/3 a", "image/3 b", "image/3 c", "sized/1", "sized/400", "html/"]
    bad += ["status/404", "robots/noai", "robots/domainbridge: noindex", "flaky/4", "endless/"]
    with serving() as server, serving() as private, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        dead = f"127.0.0.1:{closed.getsockname()[1]}"
        urls = [f"{server.url}/{path}" for path in good + bad]
        urls += [f"{private.url}/image/1", f"http://{dead}/", (tmp_path / "a.png").as_uri(), "?"]
        limits = {"allow_hosts": [server.host, dead], "max_megapixels": 0.1, "max_mb": 1}
        hits, settings = hits_for(urls), resolve_settings({"download": limits})

        first = fetch(hits, settings)
        assert first.failures == {
            **{"placeholder": 4, "too many pixels": 1, "not an image": 1},
            **{"not found": 1, "opted out": 2, "server error": 1, "too large": 1},
            **{"private address": 1, "no connection": 1, "bad URL": 2},
        }
        assert (sorted(first.files), private.requests) == (["id0", "id1", "id2", "id3"], [])
        got, sent = (np.asarray(decode(d), float) for d in (first.files["id1"].read(), picture(2)))
        assert np.abs(got - sent).mean() < 5

        asked = len(server.requests)
        assert (fetch(hits, settings), len(server.requests)) == (first, asked)

        later = time.time() + FIRST_WAIT + 1
        monkeypatch.setattr(time, "time", lambda: later)
        with spreading(lambda work, batches: map(pickle.loads(pickle.dumps(work)), batches)):
            assert len(fetch(hits, settings).files) == 5
        assert server.requests[asked:] == ["/flaky/4"]


@pytest.mark.parametrize(
    ("cause", "advice", "retried"),
    [("private address", "--allow-host", False), ("unknown host", "Check the network", True)],
)
def test_nearly_everything_failing_fails_the_run(cause, advice, retried, monkeypatch):
    monkeypatch.setattr("urllib.request.getproxies", dict)
    settings, urls = resolve_settings(), [f"unused:{n}" for n in range(20)]
    memory = Memory.at_home(settings.download)
    memory.keep(urls[0], as_stored(picture(0), settings.download))
    for url in urls[1:]:
        memory.fail(url, cause)
    with pytest.raises(UserError, match=f"Only 1 of 20 .* 19 {cause}.*{advice}"):
        fetch(hits_for(urls), settings)
    assert memory.is_due(urls[1]) == retried


def test_a_popular_picture_is_no_placeholder():
    captions = [
        "Red mug",
        "a red mug, 11 oz",
        "gift idea",
        "a mug",
        "a bike",
        "the desk of a child",
    ]
    hits = [Hit(text, text, 1.0, "", url=f"unused:{text}") for text in captions]
    settings = resolve_settings()
    memory = Memory.at_home(settings.download)
    for at, hit in enumerate(hits):
        memory.keep(hit.url, as_stored(picture(at // 3), settings.download))
    fetched = fetch(hits, settings)
    assert (list(fetched.files), fetched.failures) == (captions[:3], {"placeholder": 3})


def test_any_failure_of_a_decoder_is_not_an_image(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("Failed to decode image")

    monkeypatch.setattr(Image, "open", fail)
    with pytest.raises(Failure, match="not an image"):
        as_stored(b"", DownloadSettings())


def test_local_images_pass_through(tmp_path):
    file = ImageFile("a", tmp_path / "a.png")
    assert fetch([Hit("id", "a", 1.0, "a", file)], resolve_settings()).files == {"id": file}


def test_a_new_limit_or_a_damaged_copy_makes_a_url_due():
    memory = Memory.at_home(DownloadSettings())
    memory.fail("a", "private address")
    memory.fail("b", "not found")
    memory.keep("c", as_stored(picture(0), memory.limits)[:-10])
    wider = Memory.at_home(DownloadSettings(allow_hosts=("mine",)))
    assert [wider.is_due(url) for url in "abc"] == [True, False, True]


def test_the_memory_is_bounded_but_spares_what_is_in_use():
    memory = Memory.at_home(DownloadSettings(cache_gb=150e-9))
    for url in "abc":
        memory.keep(url, bytes(100))
    memory.prune({memory.image("a")})
    assert [memory.image(url).exists() for url in "abc"] == [True, False, False]


def test_a_stored_image_is_upright_small_and_without_metadata():
    exif, photo = Image.Exif(), io.BytesIO()
    exif.update({0x0112: 6, 0x013B: "A. Photographer"})
    decode(picture(0, (1200, 600))).save(photo, "JPEG", exif=exif, comment="Photographer")
    stored = as_stored(photo.getvalue(), DownloadSettings())
    assert (Image.open(io.BytesIO(stored)).size, b"Photographer" in stored) == ((448, 896), False)


def test_a_blank_image_is_a_placeholder():
    blank = io.BytesIO()
    Image.new("RGB", (200, 200), "beige").save(blank, "PNG")
    with pytest.raises(Failure, match="placeholder"):
        as_stored(blank.getvalue(), DownloadSettings())


def test_a_narrow_picture_is_kept_and_a_spacer_is_not():
    assert decode(as_stored(picture(0, (224, 26)), DownloadSettings())).size == (224, 26)
    for size in ((600, 2), (20, 20)):
        with pytest.raises(Failure, match="placeholder"):
            as_stored(picture(0, size), DownloadSettings())


def test_an_outage_midway_stops_the_run_and_condemns_no_link():
    with serving() as server:
        settings = resolve_settings({"download": {"allow_hosts": [server.host], "threads": 4}})
        memory = Memory.at_home(settings.download)
        arrived = [f"{server.url}/image/{n}" for n in range(60)]
        for n, url in enumerate(arrived):
            memory.keep(url, as_stored(picture(n), settings.download))
        rest = [f"{server.url}/flaky/{n}" for n in range(2 * OUTAGE_LINKS)]
        with pytest.raises(UserError, match=f"{OUTAGE_LINKS} links in a row"):
            fetch(hits_for(arrived + rest), settings)
    assert len(server.requests) < len(rest) and all(map(memory.is_due, rest))
