"""Publishing, rolling back, and the user's own files."""

import shutil
import threading

import pytest

from domainbridge import api
from domainbridge.flows import output
from domainbridge.flows.files import describe, exchange, manifest_of


def publish(folder, text, keep=3):
    with folder.locked():
        draft, number = folder.draft()
        (draft / "student").mkdir()
        for name in ("student/a.safetensors", f"student/{text}.json", "predictions.csv"):
            (draft / name).write_text(text)
        (draft / "run.json").write_text(f'{{"version": {number}, "stages": {{}}}}')
        folder.publish(draft, number, {"identity": text, "files": manifest_of(draft)})
        folder.prune(keep)


def shown(folder):
    files = (path for path in folder.path.rglob("*") if path.is_file())
    names = {path.relative_to(folder.path).as_posix(): path for path in files}
    return {n: p.read_text() for n, p in names.items() if not n.startswith((".", "run.json"))}


def version_of(text):
    return dict.fromkeys(["student/a.safetensors", f"student/{text}.json", "predictions.csv"], text)


@pytest.fixture(params=["exchange", "two renames"])
def folder(tmp_path, request, monkeypatch):
    if request.param != "exchange":
        monkeypatch.setattr(output, "exchange", lambda *_: False)
    return output.OutputFolder(tmp_path / "out")


def test_rollback_walks_back_through_the_versions_that_are_kept(folder):
    for text in ("one", "two", "three", "four"):
        publish(folder, text)
    assert shown(folder) == version_of("four")
    assert sorted(version.number for version in folder.versions()) == [2, 3, 4]
    assert api.rollback(folder.path)["version"] == 3
    publish(folder, "five")
    api.rollback(folder.path)
    assert shown(folder) == version_of("three"), "four was rolled back, so it does not return"
    api.rollback(folder.path)
    with pytest.raises(api.UserError, match="no earlier version"):
        api.rollback(folder.path)


def test_outputs_are_real_files_that_share_their_bulk(folder):
    publish(folder, "one")
    assert not any(path.is_symlink() for path in folder.path.rglob("*"))
    assert (folder.path / "student/a.safetensors").stat().st_nlink == 2
    assert (folder.path / "predictions.csv").stat().st_nlink == 1


def test_the_users_files_survive_publishing_and_rollback(folder):
    publish(folder, "one")
    mine = {"notes.txt": "top", "student/deep/notes.txt": "inside"}
    for name, text in (mine | {"predictions.csv": "eno", "student/two.json": "clash"}).items():
        (folder.path / name).parent.mkdir(exist_ok=True)
        (folder.path / name).write_text(text)
    publish(folder, "two")
    api.rollback(folder.path)
    files = shown(folder)
    aside = {n.split("/", 2)[2]: files.pop(n) for n in list(files) if n.startswith("set-aside")}
    assert aside == {"predictions.csv": "eno", "student/two.json": "clash"}
    assert files == version_of("one") | mine


def test_an_interrupted_swap_leaves_the_old_version(folder, monkeypatch):
    publish(folder, "one")
    (folder.path / "student/notes.txt").write_text("mine")
    swap, calls = output.exchange, []

    def interrupt_the_second(*paths):
        calls.append(paths)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return swap(*paths)

    monkeypatch.setattr(output, "exchange", interrupt_the_second)
    with pytest.raises(KeyboardInterrupt):
        publish(folder, "two")
    assert shown(folder) == version_of("one") | {"student/notes.txt": "mine"}
    assert folder.current().number == 1


@pytest.mark.parametrize("earlier", [True, False])
def test_a_swap_that_was_killed_is_not_taken_for_the_users_files(folder, monkeypatch, earlier):
    if earlier:
        publish(folder, "one")
    with monkeypatch.context() as killed:
        killed.setattr(folder, "_switch", lambda version, *_: folder.install(version))
        publish(folder, "two")  # It goes on to prune, as the next run does even if it fails.
    assert shown(folder) == version_of("one" if earlier else "two")
    folder.check()
    publish(folder, "three")
    assert shown(folder) == version_of("three")


def test_foreign_files_in_the_way_are_refused(folder):
    publish(folder, "one")
    folder.check()
    shutil.rmtree(folder.hidden)
    with pytest.raises(api.UserError, match="student is in the way"):
        folder.check()


def test_runs_at_once_take_turns_and_a_reader_always_finds_a_model(tmp_path):
    (tmp_path / "a").mkdir(), (tmp_path / "b").mkdir()
    atomic = exchange(tmp_path / "a", tmp_path / "b")
    folder = output.OutputFolder(tmp_path / "out")
    publish(folder, "first")

    def write(name):
        for number in range(10):
            publish(output.OutputFolder(folder.path), f"{name}{number}")

    writers = [threading.Thread(target=write, args=[name]) for name in "xy"]
    for writer in writers:
        writer.start()
    while atomic and any(writer.is_alive() for writer in writers):
        assert describe(folder.path / "student/a.safetensors")[0] > 0
    for writer in writers:
        writer.join()
    assert folder.current().number == 21
    assert shown(folder) in (version_of("x9"), version_of("y9"))
