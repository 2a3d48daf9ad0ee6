"""The manual's commands and Python run, on tiny models and generated folders; its links resolve."""

import csv
import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import pytest
import typer.main
from markdown_it import MarkdownIt
from PIL import Image

from domainbridge import api
from domainbridge.api.cli import app, main
from domainbridge.core.settings import resolve_settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOT_RUN = re.compile(r"\b(serve|deploy|demo|benchmarks|resnet\d+|ViT-|DATA)|://|\.tsv")
"""What needs a server, real weights or a remote pool. Such commands are only parsed."""
PLACEHOLDERS = ("POOL", "IMAGES", "LABELLED")
QUICK = {
    "retrieval.relevance_filter": False,
    "retrieval.concept_filter": False,
    "finetune.epochs": 1,
    "distill.epochs": 2,
    "distill.min_steps": 0,
    "source.epochs": 1,
}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory, paint, tiny):
    """Everything that the examples name."""
    folder = tmp_path_factory.mktemp("manual")
    for name in ("photos", "images", "labelled"):
        paint(folder / name, per_class=4)
    for seed, name in enumerate(("new-photos", "old-labelled", "pool"), start=1):
        paint(folder / name, per_class=4, seed=seed)
    for image in folder.glob("pool/*/*.png"):
        Image.open(image).resize((200, 160)).save(image)
        image.with_suffix(".txt").write_text(image.stem)
    shutil.copy(folder / "photos/red/red-0-0.png", folder / "photo.jpg")
    (folder / "classes.txt").write_text("deep_blue\ngreen\nred\n")
    for seed, name in enumerate(("old-model", "other-model")):
        api.train_source(folder / "old-labelled", folder / name, tiny | QUICK | {"seed": seed})
    api.run(folder / "photos", folder / "classes.txt", out=folder / "out", settings=tiny | QUICK)
    return folder


def run_command(line):
    words = shlex.split(line, comments=True)
    if not words or Path(words[0]).name != "domainbridge" or words[1].startswith("-"):
        return
    if NOT_RUN.search(shlex.join(words)):
        typer.main.get_command(app).commands[words[1]].make_context(words[1], words[2:])
        return
    with pytest.raises(SystemExit) as ending:
        main([word.lower() if word in PLACEHOLDERS else word for word in words[1:]])
    assert ending.value.code == 0, line
    if words[1] == "sample":
        fill_in(Path(words[2]) / "sample.csv")


def fill_in(sheet):
    header, *rows = csv.reader(sheet.read_text().splitlines())
    filled = [[number, Path(path).parent.name, path, place] for number, _, path, place in rows]
    with sheet.open("w", newline="") as file:
        csv.writer(file).writerows([header, *filled])


@each_page
def test_the_examples_run(page, folder, tiny, monkeypatch):
    from torch.nn import Identity

    monkeypatch.chdir(folder)
    (folder / "out/sample.csv").unlink(missing_ok=True)
    shrunk = partial(resolve_settings, tiny, QUICK)
    monkeypatch.setattr("domainbridge.api.arguments.resolve_settings", shrunk)
    for block in (token for token in tokens(page) if token.type == "fence"):
        if block.info == "sh":
            for line in block.content.replace("\\\n", " ").splitlines():
                run_command(line)
        elif block.info == "python" and not NOT_RUN.search(block.content):
            exec(block.content, {"MyNet": Identity})


def anchors(page):
    found = tokens(page)
    titles = (found[at + 1].content for at, one in enumerate(found) if one.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_and_anchors_resolve(page):
    inline = (child for token in tokens(page) for child in token.children or [])
    for link in filter(None, (one.attrGet("href") or one.attrGet("src") for one in inline)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link
