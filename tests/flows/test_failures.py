"""Each failure ends in the unbroken run's result, or in one line with the last output in place."""

import logging
import resource
import shutil
from contextlib import contextmanager

import pytest
from huggingface_hub import constants as hub

from benchmarks import kills
from domainbridge.api.cli import main
from domainbridge.core.progress import listening


@pytest.fixture(scope="module")
def finished(tmp_path_factory, lay_out, quick):
    """The folder of a finished run, its arguments, and the digests of its outputs."""
    folder = lay_out(tmp_path_factory.mktemp("failures"))
    arguments = ["run", *kills.arguments_for(folder, quick), f"--out={folder / 'out'}"]
    assert status(arguments) == 0
    return folder, arguments, kills.outputs(folder)


def status(arguments):
    with pytest.raises(SystemExit) as ending:
        main(arguments)
    return ending.value.code


@pytest.fixture
def run(finished, capsys, monkeypatch):
    """Run the command. Whether or not it ends in `error`, the outputs must be the first ones."""
    folder, arguments, expected = finished
    # Prefect, if another test imported it first, also logs to a file of pytest's.
    monkeypatch.setattr(logging.getLogger(), "handlers", [])

    def run(*more, error=None):
        code, said = status([*arguments, *more]), capsys.readouterr().err
        assert code == (1 if error else 0), said
        if error:
            assert said.splitlines()[-1].startswith("error: ") and error in said.splitlines()[-1]
        assert "Traceback" not in said
        outputs = kills.outputs(folder)
        assert {k: v for k, v in outputs.items() if not k.startswith("set-aside")} == expected
        return said

    return run


@contextmanager
def no_file_larger_than(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def damage(files):
    files = [file for file in files if file.is_file()]
    assert files
    for file in files:
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def test_a_full_disk(run):
    for size in (20_000, 2_000_000, 20_000):  # The scans, then the weights, then a checkpoint.
        with no_file_larger_than(size):
            run("--redo=finetune", error="free some space")
    assert "finetune: started" in run()


def test_damaged_features_scans_and_index(run, fresh_home):
    run("--redo=build-aux")
    for pattern in ("cache/features/*/*", "cache/scans*", "indexes/*/*.*"):
        damage(fresh_home.glob(pattern))
    run("--redo=build-aux")


def test_damaged_shards_and_stage_outputs(run, finished):
    stages = finished[0] / "out/.domainbridge/stages"
    for pattern in ("*/*/auxiliary/*/*.tar", "label/*/labels.*", "distill/*/.finished.json"):
        damage(stages.glob(pattern))
    said = run()
    assert all(f"{stage}: started" in said for stage in ("build-aux", "label", "distill"))


def test_a_damaged_checkpoint(run, finished):
    def stop_training(loop, *_):
        if loop == "Distilling":
            raise OSError("stopped")

    with listening(stop_training):
        run("--redo=distill", error="stopped")
    damage(finished[0].glob("out/.domainbridge/stages/distill/*/checkpoint.pt"))
    assert "distill: started" in run()


def test_a_loss_that_turns_nan(run):
    run("--set=distill.learning_rate=1e38", "--set=distill.epochs=9", error="The loss became")


@pytest.mark.parametrize(
    ("mistake", "error"),
    [("--set=device=cuda:99", "no device 'cuda:99'"), ("--set=student.arch=resnet5O", "resnet5O")],
)
def test_a_wrong_device_or_network_is_found_before_the_index(run, mistake, error):
    said = run(mistake, "--redo=index", error=error)
    assert said.splitlines()[:-1] == ["3 classes: 'red', 'green', 'deep_blue'."]


def test_no_network_with_and_without_cached_weights(run, finished, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)  # The hub reads its variables on import.
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path))
    keys = ("clip.model", "student.arch", "refine.backbone")
    named = [f"--set={key}=hf-hub:tiny/{key}" for key in keys]
    for key, setting in zip(keys, named, strict=True):
        run(setting, error="check the name and the network")
        repository, commit = tmp_path / f"models--tiny--{key}", "0" * 40
        shutil.copytree(tiny[key].removeprefix("local-dir:"), repository / "snapshots" / commit)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
    assert status([*finished[1], *named, f"--out={tmp_path / 'out'}"]) == 0
    assert kills.outputs(tmp_path)["predictions.csv"] == finished[2]["predictions.csv"]


def test_killed_runs_resume_to_the_unbroken_runs_result(project, tiny):
    settings = tiny | kills.SETTINGS | {"finetune.epochs": 6, "distill.epochs": 30}
    found = kills.measure(
        kills.arguments_for(project, settings), project, [["finetune", "distill"]]
    )
    (chain,) = found["chains"]
    assert {"predictions.csv", "student/model.safetensors"} <= {*found["files_compared"]}
    assert chain["files_that_differ"] == [] and len(chain["kills"]) == 2
    for kill in chain["kills"]:
        assert kill["processes_left"] == kill["finished_epochs_repeated"] == 0
        assert kill["finished_parts_repeated"] == kill["finished_stages_repeated"] == 0
