"""Get the images of search hits: local ones as they are, the rest once and for all runs."""

import json
import logging
import os
import re
import sys
import tempfile
import urllib.request
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from subprocess import PIPE, Popen

from ..core.errors import UserError
from ..core.progress import track
from ..core.settings import Settings
from ..core.sources import ImageFile
from ..core.storage import digest, key_of
from ..index.files import read_range
from ..index.hits import Hit, RemoteImage
from ..index.shortlist import FILLER
from ..index.spread import current_mapper
from .download_guard import Failure
from .download_image import as_stored
from .download_memory import OUTAGE_LINKS, OUTAGE_STATUS, PASSING, Memory

log = logging.getLogger(__name__)

SPREAD_URLS = 2000
"""The URLs in each batch when downloads are spread: a batch takes seconds to start."""
PLACEHOLDER_CAPTIONS = 3
"""One image that arrives from this many URLs, under unrelated captions, shows none of them."""


@dataclass(frozen=True)
class Fetched:
    """The image of each hit that has one, by `Hit.id`, and how many failed for each cause."""

    files: dict[str, ImageFile]
    failures: dict[str, int]


def fetch(hits: Sequence[Hit], settings: Settings) -> Fetched:
    """Request only what is not remembered. Raises `UserError` if nearly everything fails."""
    local = {hit.id: hit.file for hit in hits if hit.file}
    distant = list({hit.id: hit for hit in hits if not hit.file}.values())
    memory = Memory.at_home(settings.download)
    due = [hit for hit in distant if memory.is_due(_address(hit))]
    # In the order of their hashes, so that the threads do not all fall on one host.
    _download(sorted({hit.url for hit in due if hit.url}, key=key_of), memory)
    _copy([hit.remote for hit in due if hit.remote], memory)
    fetched = _collect(distant, memory)
    if due:
        memory.prune({file.path for file in fetched.files.values()})
    if distant:
        log.info("%d of %d images are here. %s", len(fetched.files), len(distant), _tally(fetched))
        _require_enough(distant, fetched, memory)
    return Fetched(local | fetched.files, fetched.failures)


def download_batch(memory: Memory, urls: Sequence[str]) -> None:
    """Run img2dataset on those of `urls` that are still due, leaving the outcomes in `memory`."""
    if not (urls := list(filter(memory.is_due, urls))):
        return
    order = {"urls": urls, "folder": str(memory.folder), "limits": memory.limits.model_dump()}
    command = [sys.executable, "-P", "-m", f"{__package__}.download_worker"]
    offline = os.environ | {"NO_ALBUMENTATIONS_UPDATE": "1"}
    with tempfile.TemporaryFile() as errors:
        with Popen(command, stdin=PIPE, stdout=PIPE, stderr=errors, env=offline) as worker:
            try:
                _converse(worker, order)
            finally:
                worker.kill()
        errors.seek(0)
        last = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
    if worker.returncode == OUTAGE_STATUS:
        raise UserError(f"{OUTAGE_LINKS} links in a row failed ({last}). {_advice(last)}")
    if worker.returncode:
        raise UserError(f"The download stopped ({last or 'killed'}): run the command again.")


def _converse(worker: Popen[bytes], order: dict) -> None:
    assert worker.stdin and worker.stdout
    with suppress(BrokenPipeError):
        worker.stdin.write(json.dumps(order).encode() + b"\n")
        worker.stdin.flush()
    done = (line for line in worker.stdout if line.strip() == b"done")
    for _ in track(done, "Downloading images", len(order["urls"])):
        pass
    worker.wait()


def _address(hit: Hit) -> str:
    """What a download is remembered by."""
    return hit.url or repr(hit.remote)


def _download(urls: Sequence[str], memory: Memory) -> None:
    if mapper := current_mapper():
        batches = [urls[at : at + SPREAD_URLS] for at in range(0, len(urls), SPREAD_URLS)]
        list(mapper(partial(download_batch, memory), batches))
    else:
        download_batch(memory, urls)


def _copy(images: Sequence[RemoteImage], memory: Memory) -> None:
    """A remote pool's own images come through fsspec, from the place that the user named."""
    most = int(memory.limits.max_mb * 1e6)

    def copy(image: RemoteImage) -> None:
        try:
            data = read_range(image.place, image.offset, min(image.size or most + 1, most + 1))
            if len(data) > most:
                raise Failure("too large")
            memory.keep(repr(image), as_stored(data, memory.limits))
        except Failure as failure:
            memory.fail(repr(image), str(failure))
        except UserError as error:
            gone = isinstance(error.__cause__, FileNotFoundError) and image.size is None
            memory.fail(repr(image), "not found" if gone else "no connection")

    with ThreadPoolExecutor(memory.limits.threads) as pool:
        list(track(pool.map(copy, images), "Copying images", len(images)))


def _collect(hits: Sequence[Hit], memory: Memory) -> Fetched:
    """Hits that share an image all keep it: only the filters can tell whose class it shows."""
    failures, sharing = Counter[str](), defaultdict[str, list[Hit]](list)
    for hit in hits:
        try:
            sharing[digest(memory.image(_address(hit)).read_bytes())].append(hit)
        except FileNotFoundError:
            failures[memory.cause(_address(hit)) or "not an image"] += 1
    files = {}
    for group in sharing.values():
        if _is_placeholder(group):
            failures["placeholder"] += len(group)
        else:
            files |= {hit.id: ImageFile(hit.origin, memory.image(_address(hit))) for hit in group}
    return Fetched(files, dict(sorted(failures.items())))


def _is_placeholder(sharing: Sequence[Hit]) -> bool:
    """A popular picture also has many URLs, but most of its captions have a word in common."""
    captions = {hit.caption.casefold() for hit in sharing}
    if min(len(set(map(_address, sharing))), len(captions)) < PLACEHOLDER_CAPTIONS:
        return False
    words = Counter(w for text in captions for w in set(re.findall(r"\w+", text)) - FILLER)
    return max(words.values(), default=0) <= len(captions) / 2


def _require_enough(hits: Sequence[Hit], fetched: Fetched, memory: Memory) -> None:
    answered = len(fetched.files)
    if answered >= memory.limits.min_success * len(hits):
        return
    for address in map(_address, hits):  # An outage says nothing about the links themselves.
        if memory.cause(address) in PASSING:
            memory.forget_failure(address)
    raise UserError(
        f"Only {answered} of {len(hits)} images could be downloaded. {_tally(fetched)} "
        + _advice(max(fetched.failures, key=fetched.failures.__getitem__))
    )


def _tally(fetched: Fetched) -> str:
    counts = ", ".join(f"{n} {cause}" for cause, n in Counter(fetched.failures).most_common())
    return f"Failed: {counts or 'none'}."


def _advice(cause: str) -> str:
    if cause == "private address":
        return "Name your own image server with --allow-host."
    if cause not in PASSING:
        return "Check the pool's URLs and the download.* limits."
    if urllib.request.getproxies().keys() & {"http", "https"}:
        return "Downloads never use a proxy: check that this machine reaches the web directly."
    return "Check the network, and run the command again."
