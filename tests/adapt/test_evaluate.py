import csv
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from domainbridge.adapt.evaluate import evaluate, join, paired_interval
from domainbridge.adapt.predictions import Prediction, read_predictions, write_predictions
from domainbridge.adapt.sample import write_sample
from domainbridge.core.errors import UserError
from domainbridge.core.labelled import read_labelled
from domainbridge.core.sources import list_images


@pytest.fixture
def table(tmp_path):
    """`table(name, labels)` writes a label for each of 0.jpg, 1.jpg and so on."""

    def table(name, labels):
        rows = (Prediction(f"{at}.jpg", label, 0.5) for at, label in enumerate(labels))
        write_predictions(tmp_path / name, rows)
        return tmp_path / name

    return table


def test_scores_and_what_did_not_match(table):
    result = evaluate(table("new", "aaabbA"), table("truth", "aaaaba" + "b"))
    assert result.images == 6 and result.accuracy == pytest.approx(500 / 6)
    assert result.per_class == {"a": 80, "b": 100} and result.mean_class_accuracy == 90
    assert result.confusions == [{"label": "a", "predicted": "b", "count": 1}]
    assert (result.unmatched_labels, result.unmatched_predictions) == (["6.jpg"], [])
    assert json.loads(json.dumps(result.as_json()))["mean_class_accuracy"] == 90
    assert "83.3% of 6" in result.render() and "no prediction: 1 ('6.jpg')" in result.render()


def test_against_counts_fixed_and_broken(table):
    result = evaluate(
        table("new", "aaaabbba"), table("truth", "aaaabbbb"), table("old", "abbbbbbb")
    )
    against = result.against
    assert (against.accuracy, against.old_accuracy, against.difference) == (87.5, 62.5, 25)
    assert (against.fixed, against.broken) == (3, 1)
    assert against.interval == pytest.approx((20 - 46.38, 20 + 46.38), abs=0.01)  # 1.96 √0.056
    assert "not shown to differ" in result.render()


@pytest.mark.parametrize("images", [20, 100])
def test_the_interval_covers_the_true_gain(images):
    draws = np.random.default_rng(0).multinomial(images, [0.12, 0.02, 0.86], 2000)
    intervals = (paired_interval(fixed, broken, images) for fixed, broken, _ in draws)
    assert 0.93 < np.mean([low <= 10 <= high for low, high in intervals]) < 0.995


def test_unknown_is_right_only_for_foreign_classes(table, tmp_path):
    said = table("predictions.csv", ["a", "a", "unknown", "unknown", "a"])
    (tmp_path / "run.json").write_text(json.dumps({"classes": ["a", "b"]}))
    scores = evaluate(said, table("truth", "aabxy")).open_set
    assert (scores.known_accuracy, scores.unknown_accuracy, scores.harmonic_mean) == (50, 50, 50)
    assert scores.foreign_labels == ["x", "y"]


def test_the_harmonic_mean_with_the_source_domain(table):
    truth = table("truth", "abab")
    result = evaluate(table("target", "abab"), truth, source=(table("source", "aaaa"), truth))
    assert (result.source_accuracy, result.harmonic_mean) == (50, pytest.approx(200 / 3))


def test_paths_join_whole_then_by_a_unique_ending():
    labelled = ["a/1.jpg", "/data/b/1.jpg", "x\\cafe\u0301.jpg", "2.jpg", "c/1.jpg"]
    predicted = ["b/1.jpg", "./a/1.jpg", "caf\u00e9.jpg", "a/2.jpg", "b/2.jpg"]
    assert list(join(labelled, predicted).items()) == [
        ("a/1.jpg", "./a/1.jpg"),
        ("/data/b/1.jpg", "b/1.jpg"),
        ("x\\cafe\u0301.jpg", "caf\u00e9.jpg"),
    ]


def test_other_class_names_are_an_error_not_a_zero(table):
    with pytest.raises(UserError, match=r"has the labels '0', '1', and .* has 'a', 'b'"):
        evaluate(table("new", "ab"), table("truth", "01"))


def test_files_that_a_spreadsheet_saved_again(tmp_path):
    said = (
        "path;label;confidence\r\n'=1+1.png;'=1+1;93,1%\r\n' b.png;café;n/a\r\nc.png;cat;\r\n;;\r\n"
    )
    sheet = "number;label;path\n1;'=1+1;'=1+1.png\n2;Cafe\u0301 ;' b.png\n3;cat.;c.png\n4;;d.png"
    for name, text in (("said.csv", said), ("sheet.csv", sheet)):
        (tmp_path / name).write_bytes(text.encode("utf-8-sig"))
    result = evaluate(tmp_path / "said.csv", tmp_path / "sheet.csv")
    assert result.per_class == {"=1+1": 100, "Cafe\u0301": 100, "cat.": 0}
    assert result.stray_labels == ["cat."] and "spelling: 'cat.'" in result.render()


def test_two_answers_for_one_image_are_refused(table):
    said = table("new", "ab")
    said.write_text(said.read_text() + "0.jpg,b,0.9\n")
    with pytest.raises(UserError, match="both 'a' and 'b'"):
        evaluate(said, table("truth", "ab"))


@given(st.text("=+-@',;\"\n| aé", min_size=1).filter(lambda text: text == text.rstrip()))
def test_any_text_comes_back_and_none_is_a_formula(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    write_predictions(path, rows := [Prediction(f"{text}.jpg", text, 0.25)])
    assert read_predictions(path) == rows
    with path.open(encoding="utf-8", newline="") as file:
        assert not any(cell.startswith(tuple("=+-@")) for row in csv.reader(file) for cell in row)


def test_a_carriage_return_in_a_name_starts_no_row(tmp_path):
    write_predictions(path := tmp_path / "p.csv", [Prediction("a.jpg\r=1+1", "cat", 0.25)])
    assert read_predictions(path) == [Prediction(r"a.jpg\r=1+1", "cat", 0.25)]


@pytest.fixture
def run(tmp_path, paint):
    images = paint(tmp_path / "images")
    (images / "red" / "red-0-0.png").rename(images / "=1+1.png")
    rows = (Prediction(file.name, "=red", 1) for file in list_images(images))
    write_predictions(tmp_path / "run" / "predictions.csv", rows)
    record = {"images": [str(images)], "classes": ["=red", "<b>green"]}
    (tmp_path / "run" / "run.json").write_text(json.dumps(record))
    return tmp_path / "run"


def test_a_sheet_is_seeded_and_evaluated_when_partly_filled(run):
    first, other, again = (write_sample(run, 10, seed).read_text() for seed in (0, 1, 0))
    assert first == again != other and len(first.splitlines()) == 11
    assert first.startswith("\ufeffnumber,")
    page = (run / "sample.html").read_text()
    assert page.count("<img") == 10 and "&lt;b&gt;green" in page
    sheet = write_sample(run, 100, 0)
    assert len(sheet.read_text().splitlines()) == 37
    filled = sheet.read_text().replace(",,'=1", ",=red,'=1").replace(",,green/", ",green,green/", 3)
    sheet.write_text(filled)
    result = evaluate(run / "predictions.csv", sheet)
    assert (result.images, result.accuracy) == (4, 25)
    assert all(file.path.is_file() for file, _ in read_labelled(sheet))
    with pytest.raises(UserError, match="already holds labels"):
        write_sample(run, 10, 0)


def test_a_sheet_is_bounded_and_replaces_no_other_file(run):
    with pytest.raises(UserError, match="from 1 to 5,000"):
        write_sample(run, 10**9, 0)
    for name in ("predictions.csv", "run.json"):
        with pytest.raises(UserError, match="choose another"):
            write_sample(run, 5, 0, run / name)


def test_a_sheet_of_only_foreign_images_can_be_scored(table):
    assert evaluate(table("new", ["unknown"] * 2), table("truth", ["car", "boat"])).accuracy == 100


def test_a_match_by_file_name_alone_is_pointed_out(tmp_path):
    (tmp_path / "run.json").write_text("{}")
    (tmp_path / "predictions.csv").write_text("path,label\njune/1.jpg,a\nall/b/2.jpg,b\n")
    (tmp_path / "truth.csv").write_text("path,label\na/1.jpg,a\nb/2.jpg,b\n")
    result = evaluate(tmp_path, tmp_path / "truth.csv")
    assert result.images == 2 and "by file name alone: 1." in result.render()
