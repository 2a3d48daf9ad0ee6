"""Input past a stated limit is refused in one line, by a process with little memory and time."""

import io
import json
import os
import struct
import subprocess
import sys
import zlib

import pytest
from PIL import Image

CAPPED = """
import contextlib, io, json, resource, sys
import psutil
import domainbridge.adapt.sample, domainbridge.adapt.evaluate, domainbridge.flows.once
import domainbridge.flows.config
from domainbridge.api.cli import main
room = psutil.Process().memory_info().vms + 400 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (room, room))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
answers = {}
for line in sys.argv[1:]:
    with contextlib.redirect_stderr(said := io.StringIO()):
        try:
            main(line.split())
        except SystemExit as ending:
            answers[line] = [ending.code, said.getvalue()]
print(json.dumps(answers))
"""
RUN = "--classes a,b --out out"
REFUSALS = {
    f"run vast.png {RUN}": "larger than 120 megapixels",
    f"run vast.gif {RUN}": "larger than 120 megapixels",
    f"run huge.jpg {RUN}": "larger than 1 GB",
    "run vast.png --classes many.txt --out out": "5,001 classes were named",
    "run vast.png --classes huge.txt --out out": "larger than 1 MB",
    "serve --config huge.txt": "larger than 1 MB",
    f"run huge.txt {RUN}": "has a line of 10,000,000 characters",
    f"run prose.txt {RUN}": "not a list of images",
    f"run elsewhere.txt {RUN}": "None of the first 1,000 images",
    "evaluate prose.txt elsewhere.txt": "not a list of images",
    "train-source elsewhere.txt --out model": "larger than 100 MB",
    "sample out -n 5001": "from 1 to 5,000 images",
}


def write_vast_images(folder, side=13_000):
    """Only their headers are that large. Pillow's own limit would let them through."""
    Image.new("RGB", (8, 8)).save(png := io.BytesIO(), "PNG")
    Image.new("P", (8, 8)).save(gif := io.BytesIO(), "GIF")
    png.getbuffer()[16:24] = struct.pack(">II", side, side)
    png.getbuffer()[29:33] = zlib.crc32(png.getvalue()[12:29]).to_bytes(4)
    gif.getbuffer()[6:10] = struct.pack("<HH", side, side)
    (folder / "vast.png").write_bytes(png.getvalue())
    (folder / "vast.gif").write_bytes(gif.getvalue())


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    write_vast_images(folder)
    (folder / "many.txt").write_text("\n".join(map(str, range(5001))))
    beginnings = {"huge.jpg": "", "huge.txt": "", "prose.txt": "Some words.\n" * 2000}
    for name, text in (beginnings | {"elsewhere.txt": "a/1.jpg cat\n" * 2000}).items():
        (folder / name).write_text(text)
        os.truncate(folder / name, 4 * 10**9)  # Sparse: the rest takes no room on disk.
    command = [sys.executable, "-c", CAPPED, *REFUSALS]
    # With an API named, a run starts no server; each of these stops before it would connect.
    environment = os.environ | {"PREFECT_API_URL": "unused"}
    return json.loads(subprocess.check_output(command, cwd=folder, env=environment, timeout=300))


@pytest.mark.parametrize("line", REFUSALS)
def test_past_a_limit(answers, line):
    code, said = answers[line]
    assert (code, said.count("\n")) == (1, 1) and REFUSALS[line] in said
