"""The filters' arithmetic, on embeddings made by hand."""

import pytest
import torch
import torch.nn.functional as F

from domainbridge.retrieval import filters
from domainbridge.retrieval.relevance import captions_inform


def unit(*rows):
    return F.normalize(torch.tensor(rows, dtype=torch.float32), dim=-1)


def test_a_stylised_query_mixes_text_and_style_by_alpha():
    query = filters.stylised_queries(unit([1, 0]), unit([0, 1]), alpha=3 / 7)
    assert query[0].tolist() == pytest.approx([0.8, 0.6])


def test_a_class_that_the_target_lacks_takes_the_overall_style():
    target = unit(*[[1, 0]] * 20, *[[0, 1]] * 20)
    probabilities = torch.tensor([[0.999, 0, 0.001]] * 20 + [[0, 1, 0]] * 20)
    styles = filters.class_styles(target, probabilities)
    assert styles[0, 0] > 0.99
    assert styles[1, 1] > 0.99
    assert styles[2].tolist() == pytest.approx([0.707, 0.707], abs=0.02)


def test_the_style_filter_drops_the_third_that_is_least_like_the_query():
    images = unit([0, 1], [1, 0], [1, 3], [3, 1], [1, 1], [2, 1])
    kept = filters.style_filter(images, unit(1, 0))
    assert kept.tolist() == [False, True, False, True, True, True]
    assert filters.style_filter(images[:1], unit(1, 0)).tolist() == [True]


def test_concept_matching_drops_images_of_other_classes_and_ambiguous_ones():
    images = unit([2, 1, 0], [1, 2, 0], [1.001, 1, 1])
    kept = filters.concept_matching_filter(images, torch.eye(3), label=0, scale=100, gamma=0.5)
    assert kept.tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("textness", "kept"),
    [
        ([-0.02, -0.021, -0.019, 0.02, 0.021], [True, True, True, False, False]),
        ([-0.04, -0.041, -0.01, -0.011], [True] * 4),
        ([0.02, 0.03], [False, False]),
        ([-0.02, 0.03], [True, False]),
        ([-0.02], [True]),
    ],
)
def test_the_gmm_drops_a_component_only_if_it_is_text(textness, kept):
    assert filters.gmm_filter(torch.tensor(textness)[:, None], torch.ones(1)).tolist() == kept


def test_captions_inform_only_if_a_class_gathers_among_its_own_hits():
    retrieved = [["a", "b", "c", "d"], ["e", "f", "g", "h"]]
    assert captions_inform(retrieved, {"a": 0, "b": 0, "c": 0, "d": 1, "e": 1, "f": 1})
    assert not captions_inform(retrieved, {"a": 0, "b": 1, "e": 0, "f": 1})
    assert captions_inform([["a", "b"], ["a", "b"]], {"a": 0, "b": 1})  # All of a tiny pool.
