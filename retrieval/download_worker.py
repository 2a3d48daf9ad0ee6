"""The process in which img2dataset downloads, with every request going through the guard.

It is a process of its own because the guard replaces `urlopen`'s opener for the whole interpreter.
It reads one line of JSON, prints a line for each URL that is done, and ends when its input closes.
"""

import io
import json
import os
import sys
import threading
import urllib.request
from pathlib import Path
from typing import Any

import fsspec
import pyarrow as pa
import pyarrow.feather
from img2dataset.downloader import Downloader

from ..core.settings.pool import DownloadSettings
from .download_guard import CAUSES, USER_AGENT, Failure, GuardedOpener
from .download_image import as_stored
from .download_memory import OUTAGE_LINKS, OUTAGE_STATUS, PASSING, Memory

URL_LIST = "memory://urls.feather"
"""In memory, like img2dataset's statistics, so that a killed run leaves no files behind."""


class _Output:
    """img2dataset's resizer and sample writer in one, writing straight into the memory.

    Its own resizer decodes an image before it counts the pixels.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory, self._unanswered = memory, []

    def resize(self, stream: io.BytesIO, _boxes: None) -> tuple[Any, ...]:
        try:
            return as_stored(stream.getvalue(), self._memory.limits), None, None, None, None, None
        except Failure as failure:
            return None, None, None, None, None, str(failure)

    def write(self, jpeg: bytes | None, _key: str, _caption: None, meta: dict[str, Any]) -> None:
        try:
            if jpeg:
                self._memory.keep(meta["url"], jpeg)
                self._unanswered.clear()
            else:
                self._fail(meta["url"], _cause(meta["error_message"]))
        except OSError as error:  # img2dataset would carry on, and lose every further download.
            print(error, file=sys.stderr, flush=True)
            os._exit(1)
        print("done", flush=True)

    def close(self) -> None:
        """Nothing is buffered."""

    def _fail(self, url: str, cause: str) -> None:
        """Stop at an outage, which would cost hours of timeouts and leave a thin result."""
        if self._memory.fail(url, cause) == 1 and cause in PASSING:
            self._unanswered.append(url)
        elif cause == "not found":
            self._unanswered.clear()
        if len(self._unanswered) >= OUTAGE_LINKS and self._memory.limits.min_success:
            for link in self._unanswered:
                self._memory.forget_failure(link)
            print(cause, file=sys.stderr, flush=True)
            os._exit(OUTAGE_STATUS)


def _cause(message: str) -> str:
    """A message that is not the guard's is urllib's, on a URL that it cannot parse."""
    return message if message in CAUSES else "bad URL"


def download(urls: list[str], memory: Memory) -> None:
    urllib.request.install_opener(GuardedOpener(memory.limits))
    output = _Output(memory)
    with fsspec.open(URL_LIST, "wb") as file:
        pyarrow.feather.write_feather(pa.table({"url": urls}), file)
    Downloader(
        sample_writer_class=lambda *_: output,
        resizer=output.resize,
        thread_count=memory.limits.threads,
        save_caption=False,
        extract_exif=False,
        output_folder="memory://",
        column_list=["url"],
        timeout=memory.limits.timeout,
        number_sample_per_shard=len(urls),
        oom_shard_count=1,
        compute_hash=None,
        verify_hash_type=None,
        encode_format="jpg",
        retries=0,
        user_agent_token=USER_AGENT,
        disallowed_header_directives=None,
    ).download_shard((0, URL_LIST))


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    order = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    memory = Memory(Path(order["folder"]), DownloadSettings.model_validate(order["limits"]))
    download(order["urls"], memory)


if __name__ == "__main__":
    main()
