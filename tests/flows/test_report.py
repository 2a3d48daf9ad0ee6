"""The report and the artifacts show strangers' text as text, at any number of classes."""

import base64
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

from markdown_it import MarkdownIt
from prefect import get_client

from domainbridge import api
from domainbridge.flows.artifacts import artifact_key
from domainbridge.flows.connection import connected

HOSTILE = '"><script>alert(1)</script> **bold**\n\n# [link](x)'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name == "src"]

    def handle_data(self, data):
        self.text += data


def run_with_galleries(stages, classes, caption):
    shown = [{"file": "thumbnails/a.jpg", "caption": caption}] * 4
    gallery = {"target": shown, "kept": {"0.1": shown}, "rejected": {"kept": shown}}
    stages.classes, stages.label = classes, classes[0]
    stages.galleries = [gallery | {"label": label} for label in classes[:12]]
    api.run(stages.project / "images", classes, pool=stages.project / "pool", out=stages.out)
    return (stages.out / "report.html").read_text()


def test_markup_in_captions_labels_and_file_names_stays_text(stages):
    (stages.project / "images/<script>**file**.jpg").write_text("broken")
    stages.out = stages.project / "hostile"
    report = run_with_galleries(stages, ["<script>**label**", "b"], HOSTILE)
    with connected(), get_client(sync_client=True) as client:
        found = client.read_artifacts(sort="CREATED_DESC")
    artifacts = [one.data for one in found if one.type == "markdown" and "hostile" in one.key]
    assert len(artifacts) == report.count("<section") == 7
    for html in (report, "".join(MarkdownIt().render(one) for one in artifacts)):
        page = Page(html)
        assert "script" not in page.tags
        for text in ("<script>**label**", "<script>**file**.jpg", " ".join(HOSTILE.split())):
            assert text in page.text
        assert page.sources and all(source.startswith("data:image/") for source in page.sources)
    charts = [base64.b64decode(one) for one in re.findall(r'svg\+xml;base64,([^"]*)', report)]
    assert "<script>**label**" in ElementTree.fromstring(charts[0]).itertext()


def test_the_report_stays_small_and_flags_thin_classes_at_345(stages):
    report = run_with_galleries(stages, [f"class {number}" for number in range(345)], "x" * 60_000)
    assert len(report.encode()) < 400_000
    assert "344 of 345 classes are thin" in report
    assert report.count("<summary>305 more</summary>") == 2


def test_artifact_keys_are_legal_and_tell_domains_apart():
    keys = {artifact_key(name, "funnel") for name in ("a-b", "a_b", "A-b", "相机", "图")}
    assert len(keys) == 5 and "a-b-funnel" in keys
    assert all(re.fullmatch("[a-z0-9-]+", key) for key in keys)
