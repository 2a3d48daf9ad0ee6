import pytest
from PIL import Image

from domainbridge import api
from domainbridge.adapt.source import train_source
from domainbridge.core.errors import UserError
from domainbridge.core.settings import resolve_settings


def test_a_resumed_stream_goes_on_as_an_unbroken_one(tiny, paint, tmp_path):
    settings, sources = resolve_settings(tiny), [tmp_path / "source"]
    train_source(paint(tmp_path / "labelled"), settings, sources[0])
    paths = sorted(paint(tmp_path / "stream", seed=1).rglob("*.png"))
    whole = api.stream(source_models=sources, settings=settings, memory=15)
    whole.predict(paths[::2])
    whole.save(tmp_path / "state")
    expected = whole.predict(paths[1::2])
    assert [label for label, _ in expected] == [path.parent.name for path in paths[1::2]]

    resumed = api.stream(source_models=sources, settings=settings, memory=15)
    resumed.resume(tmp_path / "state")
    assert resumed.predict([Image.open(path) for path in paths[1::2]]) == expected
    resumed.save(tmp_path / "later")
    assert (tmp_path / "later").stat().st_size == (tmp_path / "state").stat().st_size
    with pytest.raises(UserError, match="cannot be read"):
        resumed.predict([b"<html>"])
    with pytest.raises(UserError, match="other models"):
        api.stream("deep_blue,green,red", settings=settings).resume(tmp_path / "state")
