import os

import numpy as np
import pytest
import timm
import torch

from domainbridge.core.compute import Compute
from domainbridge.core.errors import UserError
from domainbridge.core.features import Features
from domainbridge.core.images import Preprocess
from domainbridge.core.network import Network
from domainbridge.core.scan import Picture, scan_images
from domainbridge.core.shelf import BLOCK, prune_shelves

CPU = Compute(torch.device("cpu"), torch.float32)
SMALL = Preprocess(32, 36)


def network(depth=1, arch="test_resnet", preprocess=SMALL, seed=0):
    torch.manual_seed(seed)
    options = {"img_size": 32} if "vit" in arch else {}
    module = timm.create_model(arch, num_classes=0, **options)
    for tensor in module.parameters():
        tensor.data += 0.05 * torch.randn_like(tensor)
    return Network(module, preprocess, CPU, depth)


@pytest.fixture
def pictures(tmp_path, paint, fresh_home):
    """A batch and one more."""
    return scan_images(paint(tmp_path / "images", 6)).pictures[: CPU.batch_size + 1]


def entries(home):
    return sorted(home.glob("cache/features/*/*"))


@pytest.mark.parametrize("arch", ["test_resnet", "test_vit", "test_convnext", "test_efficientnet"])
@pytest.mark.parametrize("depth", [0, 2, None])
def test_trunk_and_tail_compute_the_whole_network(arch, depth):
    cut, pixels = network(depth, arch), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(cut(pixels), cut.module(pixels), atol=1e-4, rtol=1e-4)
    assert bool(cut.tail_parameters()) == (depth != 0)


def test_a_cut_that_is_not_there_is_refused():
    with pytest.raises(UserError, match="cannot be cut"):
        network(99)


def test_an_embedding_does_not_depend_on_its_company(pictures):
    backbone = network()
    together = Features(backbone).embeddings([*pictures, pictures[0]])
    for at in (0, 5, 16):
        assert torch.equal(together[at], backbone.embed([SMALL.read(pictures[at].read())])[0])
    assert torch.equal(together[0], together[-1])


def test_a_trained_tail_reuses_the_trunk_and_not_the_embeddings(pictures, monkeypatch):
    backbone = network()
    before, crop = Features(backbone).embeddings(pictures), SMALL.read(pictures[0].read())
    monkeypatch.delattr(Picture, "read")
    for parameter in backbone.tail_parameters():
        parameter.data += 0.1
    after = Features(backbone).embeddings(pictures)
    assert not torch.equal(after, before) and torch.equal(after[:1], backbone.embed([crop]))


@pytest.mark.parametrize("change", [{"seed": 1}, {"preprocess": Preprocess(32, 48)}, {"depth": 2}])
def test_other_weights_preprocessing_or_cut_share_nothing(pictures, fresh_home, change):
    for backbone in (network(), network(), network(**change)):
        Features(backbone).prepare(pictures[:1])
    assert len(entries(fresh_home)) == 2


@pytest.mark.parametrize(
    "damage", [lambda d: b"", lambda d: d[:-9], lambda d: d[:-2] + b"\xff\xff"]
)
def test_a_damaged_entry_is_computed_again(pictures, fresh_home, damage):
    features = Features(network())
    before = features.embeddings(pictures)
    for entry in entries(fresh_home):
        entry.write_bytes(damage(entry.read_bytes()))
    assert torch.equal(features.embeddings(pictures), before)


def test_random_views_follow_the_seed_and_are_not_stored(pictures, fresh_home):
    features = Features(network())
    a, b, c = (features.hidden(pictures, np.random.default_rng(seed)) for seed in (0, 0, 1))
    assert torch.equal(a, b) and not torch.equal(a, c) and not entries(fresh_home)


def test_pruning_keeps_what_was_used_last(pictures, fresh_home):
    features = Features(network(0))
    features.embeddings(pictures)
    for entry in entries(fresh_home):
        os.utime(entry, (1, 1))
    features.embeddings(pictures[:3])
    prune_shelves(20)
    prune_shelves(3.5 * BLOCK / 1e9)
    assert {entry.name for entry in entries(fresh_home)} == {one.digest for one in pictures[:3]}
