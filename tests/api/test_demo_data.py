import subprocess
import sys

import numpy as np
import pytest

from domainbridge.api.demo_data import write_demo
from domainbridge.core.classes import read_classes
from domainbridge.core.images import decode


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return write_demo(tmp_path_factory.mktemp("demo"))


def test_each_class_has_its_own_icons_drawn_whole(demo):
    labels = read_classes(demo.classes).labels
    assert sorted(labels) == sorted(folder.name for folder in demo.images.iterdir())
    for label in labels:
        files = list((demo.images / label).iterdir())
        assert len(files) == 24
        assert all(file.name.startswith(label) for file in files)
        for file in files:
            ink = np.asarray(decode(file.read_bytes())) < 128
            assert ink.mean() > 0.02
            assert ink[1:-1, 1:-1].sum() == ink.sum()


def test_the_pool_is_captioned_names_every_class_and_shares_no_image_with_the_target(demo):
    pool = list(demo.pool.rglob("*.png"))
    words = {word for file in pool for word in file.with_suffix(".txt").read_text().split()}
    assert words > set(read_classes(demo.classes).labels)
    target = {file.read_bytes() for file in demo.images.rglob("*.png")}
    assert target.isdisjoint(file.read_bytes() for file in pool)


def test_writing_again_mends_damage_touches_nothing_else_and_needs_no_qt(demo):
    folder = demo.images.parent
    damaged, *others = sorted(folder.rglob("*.png"))
    original, stamps = damaged.read_bytes(), [file.stat().st_ctime_ns for file in others]
    damaged.write_bytes(b"")
    script = (
        "import sys, pathlib; sys.modules['qtpy'] = None;"
        "from domainbridge.api.demo_data import write_demo; write_demo(pathlib.Path(sys.argv[1]))"
    )
    subprocess.run([sys.executable, "-c", script, folder], check=True)
    assert damaged.read_bytes() == original
    assert [file.stat().st_ctime_ns for file in others] == stamps
