"""Mistakes are one line, and cost no heavy import."""

import json
import subprocess
import sys

import pytest

from domainbridge import api
from domainbridge.api.cli import app, main
from domainbridge.core.settings import parse_assignments, resolve_settings

ATTEMPTS = """
import contextlib, io, json, sys
from domainbridge.api.cli import main
answers = {}
for line in sys.argv[1:]:
    with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(said):
        try:
            main(line.split())
        except SystemExit as ending:
            heavy = sorted({"torch", "prefect"} & set(sys.modules))
            answers[line] = [ending.code, said.getvalue(), heavy]
print(json.dumps(answers))
"""
RUN = "run images --classes a,b --out out"
MISTAKES = {
    "run empty --classes a,b --out out": "no images in",
    "run nowhere --classes a,b --out out": "does not exist",
    "run broken --classes a,b --out out": "None of the 1 images",
    "run images --out out": "No classes",
    "run images --classes a,a --out out": "named twice",
    "run images --classes a,b --out taken": "predictions.csv is in the way",
    "run images --classes a,b --out taken/predictions.csv": "not a folder",
    f"{RUN} --set sed=1": "did you mean seed?",
    f"{RUN} --recipe slow": "recipe",
    f"{RUN} --redo all": "no stage 'all'",
    f"{RUN} --open-set --set refine.enabled=false": "needs label refinement",
    f"{RUN} --pool nowhere": "nowhere",
    f"{RUN} --source-model nowhere.pt": "nowhere.pt",
    "build-aux images --classes a,b --out out": "needs a pool",
    "train-source images --out taken": "did not write",
    "train-source images --out logs": "did not write",
    "train-source images --out taken/predictions.csv": "not a folder",
    "train-source nowhere --out model": "nowhere",
    "predict zero-shot empty --classes a,b --out p.csv": "no images in",
    "index empty": "empty",
    "demo --out .": "data is in the way",
    "serve": "no config file",
    "rollback empty": "No run has published",
}


@pytest.fixture(scope="module")
def answers(tmp_path_factory, paint):
    folder = tmp_path_factory.mktemp("mistakes")
    paint(folder / "images", per_class=1)
    names = ("empty/notes.txt", "broken/a.jpg", "taken/predictions.csv", "data/classes.txt")
    for name in (*names, "logs/training.json"):
        (folder / name).parent.mkdir()
        (folder / name).write_text("mine")
    command = [sys.executable, "-c", ATTEMPTS, "--help", "run --help", "settings", *MISTAKES]
    answers = json.loads(subprocess.check_output(command, cwd=folder))
    assert not (folder / "out").exists()
    return answers


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_is_one_line_before_prefect_or_torch(answers, line):
    code, said, heavy = answers[line]
    assert (code, said.count("\n"), heavy) == (1, 1, [])
    assert MISTAKES[line] in said


@pytest.mark.parametrize("line", ["--help", "run --help", "settings"])
def test_help_needs_neither_prefect_nor_torch(answers, line):
    code, said, heavy = answers[line]
    assert (code, heavy) == (0, []) and said


def test_listed_settings_can_be_given_back(answers):
    lines = [line for line in answers["settings"][1].splitlines() if not line.startswith(" ")]
    assert len(lines) == len(api.settings())
    given = parse_assignments([line for line in lines if not line.endswith("= null")])
    assert resolve_settings(given) == resolve_settings()


def test_each_command_is_a_documented_function():
    names = [
        (one.name or one.callback.__name__).replace("-", "_") for one in app.registered_commands
    ]
    assert sorted(names) == sorted(set(api.__all__) - {"UserError", "stream"})
    assert all(getattr(api, name).__doc__ for name in names)


def test_an_error_in_handling_ctrl_c_is_still_ctrl_c(monkeypatch):
    def interrupted(*_, **__):
        try:
            raise KeyboardInterrupt
        finally:
            raise ValueError("Task run is not set")

    monkeypatch.setattr("domainbridge.api.cli.app", interrupted)
    with pytest.raises(SystemExit, match="130"):
        main([])
