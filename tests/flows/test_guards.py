"""A run that nobody watches does not publish a suspicious result."""

import shutil

import pytest

from domainbridge import api
from domainbridge.adapt.predictions import Prediction, write_predictions
from domainbridge.core.sources import list_images
from domainbridge.flows.changes import compare
from domainbridge.flows.connection import connected
from domainbridge.flows.deployed import adapt_flow

DOMAIN = '[domains.{0}]\nimages = "{1}"\nclasses = "red,green,deep_blue"\nout = "{0}"\n'


@pytest.fixture
def adapt(stages):
    config = stages.project / "domainbridge.toml"
    config.write_text('[pool]\nsource = "pool"\n' + DOMAIN.format("out", "images"))

    def adapt(domain="out", **parameters):
        stages.calls.clear()
        with connected():
            adapt_flow(str(config), domain, **parameters)

    adapt()
    adapt.config = config
    return adapt


def published(stages):
    return (stages.out / "predictions.csv").read_text()


@pytest.mark.parametrize(
    ("folder", "said"), [("images", "target images .* 24 to 16"), ("pool", "pool .* 60 to 40")]
)
def test_a_half_synced_folder_is_refused_before_any_work(stages, adapt, folder, said):
    before = published(stages)
    shutil.rmtree(stages.project / folder / "red")
    with pytest.raises(api.UserError, match=said):
        adapt()
    assert (stages.calls, published(stages)) == ([], before)
    adapt(force=True)
    assert stages.calls[0] == "build-aux"


def test_a_download_outage_is_refused_and_tried_again(stages, adapt):
    stages.retrieved = 2
    with pytest.raises(api.UserError, match="auxiliary images has fallen from 10 to 2"):
        adapt(settings={"seed": 1})
    stages.retrieved = 10
    adapt(settings={"seed": 1})
    assert stages.calls[0] == "build-aux"


def test_a_model_that_disagrees_sharply_needs_force_and_stays_rolled_back(stages, adapt):
    before, stages.label = published(stages), "green"
    for _ in range(2):
        with pytest.raises(api.UserError, match=r"disagrees .* on 100%"):
            adapt(settings={"seed": 1})
    assert published(stages) == before
    adapt(settings={"seed": 1}, force=True)
    assert (stages.calls, "green,0.5" in published(stages)) == ([], True)

    api.rollback(stages.out)
    with pytest.raises(api.UserError, match="rolled back"):
        adapt(settings={"seed": 1})
    assert published(stages) == before


def test_the_published_model_judges_images_that_it_never_saw(stages, adapt, paint, monkeypatch):
    def old_model(model, images, out, settings):
        assert (model / "weights.safetensors").exists()
        write_predictions(out, (Prediction(f.name, "green", 1) for f in list_images(images)))

    monkeypatch.setattr("domainbridge.adapt.predict.predict", old_model)
    shutil.rmtree(stages.project / "images")
    paint(stages.project / "images", per_class=8, seed=5)
    with pytest.raises(api.UserError, match="disagrees"):
        adapt()


def test_one_failing_domain_fails_the_run_without_stopping_the_others(stages, adapt):
    adapt.config.write_text(DOMAIN.format("lost", "nowhere") + DOMAIN.format("second", "images"))
    with pytest.raises(api.UserError, match=r"1 of 2 domains failed\. lost: .*nowhere"):
        adapt("all")
    assert (stages.project / "second/predictions.csv").exists()


def test_drift_is_an_angle_and_the_mix_shift_a_share():
    old = {"images": ["a"], "auxiliary": None, "target_mean": [1, 0], "prior": {"x": 0.5, "y": 0.5}}
    new = old | {"images": ["b"], "target_mean": [0.75**0.5, 0.5], "prior": {"x": 0.8, "y": 0.2}}
    changes = compare(old, new)
    assert (changes.drift, changes.mix_shift) == (30, 0.3)
