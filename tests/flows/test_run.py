"""What is computed again, and what is reused."""

import json
import os
import shutil
import time
import zipfile

import pytest

from domainbridge.core.settings import resolve_settings
from domainbridge.flows import caches
from domainbridge.flows import stages as definitions

EVERY = ["build-aux", "label", "finetune", "distill", "recommend"]


def record(stages):
    return json.loads((stages.out / "run.json").read_text())


def test_each_change_redoes_only_what_depends_on_it(stages, paint):
    first = stages.run()
    assert stages.calls == list(first.computed) == EVERY
    assert "Recommended model: student. It agrees best." in first.render()
    assert "A note." in first.render()

    repeat = stages.run()
    assert (stages.calls, repeat.published, repeat.record["version"]) == ([], False, 1)

    (stages.project / "images/red").rename(stages.project / "images/renamed")
    stages.run()
    assert stages.calls == ["recommend"]

    stages.run(settings={"retrieval.gamma": 0.9})
    assert stages.calls == ["build-aux"], "the shards came out the same"

    stages.run(settings={"retrieval.gamma": 0.9}, redo="distill")
    assert stages.calls == ["distill", "recommend"]

    paint(stages.project / "images", per_class=1, seed=3)
    (stages.project / "images/green/green-0-0.png").unlink()
    stages.retrieved = 12
    changes = stages.run().changes
    assert stages.calls == EVERY
    assert (changes.added, changes.dropped, changes.auxiliary) == (3, 1, {"red": (2, 0)})


def test_a_researchers_functions_never_get_an_old_result(stages):
    stages.run()
    for _ in range(2):
        stages.run(filters=[print], loss=print)
        assert stages.calls == ["build-aux", "distill"]


def test_a_failed_run_keeps_the_last_result_and_resumes(stages):
    stages.run()
    stages.fail_in = "distill"
    with pytest.raises(RuntimeError, match="distill broke"):
        stages.run(settings={"seed": 1})
    assert (stages.out / "clip/weights.safetensors").read_text() == "0"

    (unfinished,) = (p for p in stages.out.glob(".*/stages/distill/*") if len([*p.iterdir()]) == 1)
    (unfinished / "student/.half-written.tmp").touch()
    zipfile.ZipFile(unfinished / "checkpoint.pt", "w").close()
    stages.fail_in = None
    stages.run(settings={"seed": 1})
    assert stages.calls == ["distill", "recommend"]
    assert stages.resumed and not (unfinished / "checkpoint.pt").exists()
    assert [path.name for path in stages.out.glob("student/*")] == ["weights.safetensors"]
    assert (stages.out / "clip/weights.safetensors").read_text() == "1"


def test_a_partial_run_stops_and_names_what_it_left_stale(stages):
    stages.run("build-aux")
    assert stages.calls == ["build-aux"]
    assert record(stages)["recommended"] is None
    stages.run()
    assert stages.calls == EVERY[1:]
    assert not stages.run("finetune").published

    stages.run("finetune", {"seed": 1})
    assert stages.calls == EVERY[:3]
    assert record(stages)["stale"] == ["student", "predictions.csv"]
    assert (stages.out / "student/weights.safetensors").read_text() == "0"
    assert stages.run(settings={"seed": 1}).record["stale"] == []


def test_skipped_stages_are_named_and_their_old_outputs_go(stages):
    stages.run()
    outcome = stages.run(pool=None, settings={"finetune.enabled": False})
    assert stages.calls == ["label", "distill", "recommend"]
    assert "No pool was given, so index and build-aux were skipped." in outcome.render()
    assert outcome.record["stages"]["finetune"] == {"state": "skipped"}
    assert not (stages.out / "auxiliary").exists()
    assert not (stages.out / "clip").exists()


def test_weights_edited_in_place_are_kept_aside_and_made_again(stages):
    stages.run()
    (stages.out / "student/weights.safetensors").write_text("mine")
    stages.run()
    assert stages.calls == ["distill"]
    assert (stages.out / "student/weights.safetensors").read_text() == "0"
    assert [f.read_text() for f in stages.out.glob("set-aside/*/student/*")] == ["mine"]


def test_a_copied_output_folder_is_still_up_to_date(stages):
    stages.run()
    copy = shutil.copytree(stages.out, stages.project / "a/out", copy_function=shutil.copyfile)
    assert not stages.run(out=copy).published
    assert stages.calls == []


def test_an_edit_to_training_code_leaves_retrieval_alone(monkeypatch):
    def keys():
        return [stage.recipe_key(resolve_settings()) for stage in definitions.STAGES.values()]

    before, code_key = keys(), definitions.code_key
    monkeypatch.setattr(definitions, "code_key", lambda name: name == "adapt" or code_key(name))
    assert [old == new for old, new in zip(before, keys(), strict=True)] == [True] + [False] * 4


@pytest.mark.parametrize(
    ("key", "value"), [("clip.model", "local-dir:{}"), ("index.pretrained", "{}/weights")]
)
def test_weights_replaced_under_the_same_name_change_the_key(tmp_path, key, value):
    settings = resolve_settings({key: value.format(tmp_path)})
    keys = set()
    for content in ("one", "other"):
        (tmp_path / "weights").write_text(content)
        keys.add(definitions.STAGES["build-aux"].recipe_key(settings))
    assert len(keys) == 2


def test_converted_models_are_bounded_but_for_those_of_today(fresh_home, monkeypatch):
    monkeypatch.setattr(caches, "MODELS_KEPT", 2)
    shelf = fresh_home / "cache/models"
    for days in (0.1, 0.2, 2, 3, 4):
        (shelf / str(days)).mkdir(parents=True)
        os.utime(shelf / str(days), (time.time() - days * 86400,) * 2)
    caches.mark_used([shelf / "4"])
    caches.prune_caches(resolve_settings())
    assert sorted(path.name for path in shelf.iterdir()) == ["0.1", "0.2", "4"]
