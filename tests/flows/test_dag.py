"""The whole DAG with its real stages, through the command line."""

import csv
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from domainbridge import api
from domainbridge.api.cli import main

CLASSES = "red,green,deep_blue"
LAUNCH = """
import sys
from domainbridge.api.cli import main
try:
    main()
finally:
    print("imported:", *sorted({"torch", "prefect"} & set(sys.modules)))
"""


@pytest.fixture(scope="module")
def sets(quick):
    return [f"--set={key}={json.dumps(value)}" for key, value in quick.items()]


@pytest.fixture(scope="module")
def command(sets):
    def command(folder, *more):
        places = [f"--pool={folder}/pool", f"--out={folder}/out", f"--classes={CLASSES}"]
        return ["run", f"{folder}/images", *places, *sets, *more]

    return command


@pytest.fixture(scope="module")
def finished(tmp_path_factory, lay_out, command):
    folder = lay_out(tmp_path_factory.mktemp("finished"))
    (folder / "images/green/green-0-3-broken.jpg").write_text("<html>")
    succeed(*command(folder))
    return folder


def succeed(*arguments):
    with pytest.raises(SystemExit) as ending:
        main(list(map(str, arguments)))
    assert ending.value.code == 0


def rows(path):
    with path.open() as file:
        return {row["path"]: (row["label"], row["confidence"]) for row in csv.DictReader(file)}


def test_a_run_leaves_every_output_and_lists_what_it_skipped(finished):
    out = finished / "out"
    record = json.loads((out / "run.json").read_text())
    assert record["skipped"] == {"green/green-0-3-broken.jpg": "not an image"}
    assert record["images"] == [str(finished / "images")]
    assert {"student", "clip", "report.html", record["recommended"]} <= {
        p.name for p in out.iterdir()
    }
    assert list(out.glob("auxiliary/alpha-0.1/*.tar"))
    assert len(rows(out / "predictions.csv")) == 24


def test_predict_gives_the_runs_own_predictions_without_prefect(finished, tmp_path):
    arguments = ["predict", finished / "out", finished / "images", "--out", tmp_path / "again.csv"]
    said = subprocess.check_output([sys.executable, "-c", LAUNCH, *arguments], text=True)
    assert said.endswith("imported: torch\n")
    again, first = rows(tmp_path / "again.csv"), rows(finished / "out/predictions.csv")
    assert {name: row[0] for name, row in again.items()} == {n: r[0] for n, r in first.items()}


def test_a_repeat_imports_no_torch_and_writes_nothing(finished, command):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in finished.glob("out/[!.]*")}

    before = stamps()
    with socket.socket() as closed:  # A web proxy that is down must not matter.
        closed.bind(("127.0.0.1", 0))
        proxy = {"http_proxy": f"http://127.0.0.1:{closed.getsockname()[1]}", "no_proxy": "other"}
        arguments = [sys.executable, "-c", LAUNCH, *command(finished)]
        said = subprocess.check_output(arguments, text=True, env=os.environ | proxy)
    assert "Up to date" in said and said.endswith("imported: prefect\n")
    assert stamps() == before


def test_names_and_unreadable_files_do_not_affect_predictions(
    finished, command, tmp_path, fresh_home
):
    shutil.copytree(finished / "pool", tmp_path / "pool")
    (tmp_path / "images").mkdir()
    originals = sorted(finished.glob("images/*/*.png"), reverse=True)
    for number, original in enumerate(originals):
        shutil.copy(original, tmp_path / f"images/{number}.png")
    succeed(*command(tmp_path))
    first, second = rows(finished / "out/predictions.csv"), rows(tmp_path / "out/predictions.csv")
    for number, original in enumerate(originals):
        assert second[f"{number}.png"] == first[f"{original.parent.name}/{original.name}"]


def test_re_retrieval_equals_retrieval_from_scratch(project, quick, paint, monkeypatch):
    def shards(out):
        options = {"pool": project / "pool", "out": project / out, "settings": quick}
        api.build_aux(project / "images", CLASSES, **options)
        return {p.parent.name: p.read_bytes() for p in project.glob(f"{out}/auxiliary/*/*.tar")}

    (project / "pool/green").rename(project / "late")
    first = shards("kept-current")
    (project / "late").rename(project / "pool/green")
    (project / "pool/red/0.png").unlink()
    (project / "pool/red/1.txt").write_text("deep blue after all")
    (project / "images/red/red-0-0.png").unlink()
    shutil.copy(project / "pool/deep_blue/2.png", project / "images/red/red-0-1.png")
    paint(project / "images", per_class=1, seed=4)
    updated = shards("kept-current")
    monkeypatch.setenv("DOMAINBRIDGE_HOME", str(project / "new-home"))
    assert first != updated == shards("from-scratch")


def test_a_source_model_brings_its_classes_and_no_pool_is_needed(finished, sets, tmp_path, capsys):
    images, source, out = finished / "images", tmp_path / "source", tmp_path / "out"
    for _ in range(2):
        succeed("train-source", images, "--out", source, *sets)
    with (source / "config.json").open("a") as edited:
        edited.write(" ")
    with pytest.raises(api.UserError, match=r"did not write .*config\.json"):
        api.train_source(images, source)
    with pytest.raises(api.UserError, match="only in yours"):
        api.run(images, "cat,dog,hen", source_models=[source], out=out)
    assert not out.exists()
    succeed("run", images, "--source-model", source, "--out", out, *sets)
    assert "index and build-aux were skipped" in capsys.readouterr().out
    assert json.loads((out / "run.json").read_text())["classes"] == sorted(CLASSES.split(","))
    succeed("evaluate", out / "predictions.csv", images, "--json")
    right = [name.startswith(row[0]) for name, row in rows(out / "predictions.csv").items()]
    assert json.loads(capsys.readouterr().out)["accuracy"] == pytest.approx(100 * sum(right) / 24)


def test_the_other_commands_work_on_a_finished_run(finished, sets, capsys):
    succeed("index", finished / "pool", *sets)
    succeed("search", finished / "pool", "green 4", "-k", "1", *sets)
    assert "green 4  (" in capsys.readouterr().out
    succeed("sample", finished / "out", "-n", "5", "--out", finished / "sheet.csv")
    assert len((finished / "sheet.csv").read_text().splitlines()) == 6


def test_the_demo_scores_before_and_after(tmp_path, sets, capsys, monkeypatch):
    monkeypatch.setattr("domainbridge.api.demo_data.CLASSES", ("bell", "heart"))
    monkeypatch.setattr("domainbridge.api.demo_data.UNRELATED", 20)
    succeed("demo", "--out", tmp_path, *sets)
    said = capsys.readouterr().out
    after = api.evaluate(tmp_path / "predictions.csv", tmp_path / "data/images").as_json()
    assert re.search(rf"before .*: +\d+\.\d%\n.* after .*: +{after['accuracy']:.1f}%", said)
    assert f"Report: {tmp_path}/report.html" in said

    (tmp_path / "data/classes.txt").write_text("my own\nnames")
    with pytest.raises(api.UserError, match=r"classes\.txt is in the way"):
        api.demo(tmp_path)


def test_the_demo_does_not_replace_a_real_run(finished):
    with pytest.raises(api.UserError, match=r"run\.json is in the way"):
        api.demo(finished / "out")


def test_no_process_outlives_ctrl_c(finished, command):
    # A test run in the background inherits a SIGINT that is ignored.
    heed = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    arguments = [sys.executable, "-c", heed + LAUNCH, *command(finished, "--redo=distill")]
    before = (finished / "out/run.json").read_text()
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        assert any("build-aux: up to date" in line for line in process.stderr)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert children and process.returncode
    deadline = time.monotonic() + 30
    while any(child.is_running() and child.status() != "zombie" for child in children):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert (finished / "out/run.json").read_text() == before
