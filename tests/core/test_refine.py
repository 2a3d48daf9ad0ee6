import pytest
import torch
import torch.nn.functional as F

from domainbridge.core import graph
from domainbridge.core.prior import background, evenness, rebalance
from domainbridge.core.refine import cosine_to_means, refine_labels
from domainbridge.core.settings import Settings
from tests.clusters import accuracy, clusters


def refined(points, logits):
    return refine_labels(
        logits, torch.zeros(logits.shape[1]), graph.joint_space([(points, 1.0)]), Settings().refine
    )


@pytest.mark.parametrize(
    "counts",
    [
        [30] * 8,
        [80, 52, 34, 22, 14, 10, 6, 4],
        [50, 50, 50, 0, 0, 0, 0, 0],
        [180, 3, 3, 3, 3, 3, 3, 2],
    ],
    ids=["even", "long tail", "absent classes", "one class"],
)
def test_refinement_mends_a_noisy_teacher_and_finds_the_prior(counts):
    points, labels, logits = clusters(counts)
    beliefs = refined(points, logits)
    assert accuracy(logits, labels) < 0.8
    assert accuracy(beliefs, labels) > 0.9
    assert (beliefs.mean(0) - torch.tensor(counts) / len(labels)).abs().max() < 0.08


@pytest.mark.parametrize("counts", [[240, 60], [285, 15], [270] + [1] * 30])
def test_a_skewed_folder_is_not_balanced_under_an_unsure_teacher(counts):
    points, labels, logits = clusters(counts, lead=2.0, noise=0.6)
    assert accuracy(refined(points, logits), labels) > min(0.9, accuracy(logits, labels))


def test_refinement_undoes_a_teachers_bias():
    points, labels, logits = clusters([40] * 6, noise=1.0)
    logits[:, 0] += 3.2
    assert accuracy(logits, labels) < 0.65
    assert accuracy(refined(points, logits), labels) > 0.95


@pytest.mark.parametrize("images", [1, 2, 3, 5])
def test_a_few_images_keep_a_sure_teachers_labels(images):
    points, labels, logits = clusters([1] * images + [0] * 4, lead=8.0, noise=0.5)
    assert accuracy(refined(points, logits), labels) == 1


def test_a_rare_class_has_fewer_neighbours_than_a_common_one():
    points, labels, _ = clusters([40, 4])
    beliefs = F.one_hot(labels) * 0.98 + 0.01
    edges = graph.Graph(F.normalize(points + 3, dim=1), beliefs, 10).edges.toarray()
    assert (edges[:40] > 0).sum(1).min() >= 10
    assert edges[40:, 40:].any() and not edges[40:, :40].any()


def test_images_that_are_each_their_own_class_keep_their_labels():
    """Look-alikes come in pairs, but the teacher tells them apart."""
    pairs = torch.eye(30).repeat_interleave(2, dim=0)
    points = F.normalize(torch.cat([pairs, 0.4 * torch.eye(60)], 1), dim=1)
    logits = torch.eye(60) * torch.tensor([8.0, 4.0]).repeat(30)
    beliefs = refine_labels(logits, torch.zeros(60), points, Settings().refine)
    assert beliefs.argmax(1).tolist() == list(range(60))


def test_identical_images_give_finite_beliefs():
    assert refined(torch.ones(6, 8), torch.zeros(6, 3)).isfinite().all()


def test_near_copies_form_one_group():
    points = clusters([10, 10, 10])[0]
    copies = points.repeat(10, 1) + 0.05 * torch.randn(
        300, 64, generator=torch.Generator().manual_seed(0)
    )
    groups = graph.group_copies(graph.joint_space([(copies, 1.0)]))
    assert groups.tolist() == list(range(30)) * 10


def test_blocked_neighbours_equal_the_dense_ones(monkeypatch):
    monkeypatch.setattr(graph, "BLOCK", 7)
    points = F.normalize(clusters([15, 15])[0], dim=1)
    dense = (points @ points.T).fill_diagonal_(-2).topk(4).indices
    assert graph.nearest(points, 4)[1].equal(dense)


def test_class_means_leave_the_image_itself_out():
    points, _, logits = clusters([6, 6])
    points, beliefs = F.normalize(points, dim=1), logits.softmax(1)
    plain = F.normalize(beliefs[1:].T @ points[1:], dim=1) @ points[0]
    torch.testing.assert_close(cosine_to_means(points, beliefs)[0], plain, atol=1e-3, rtol=0)


def test_evenness_by_hand():
    assert evenness(torch.eye(4)) == pytest.approx(1)
    assert evenness(torch.eye(4)[[0, 0, 1, 1]]) == pytest.approx(0.5)


def test_balancing_does_not_fill_a_class_that_is_ruled_out():
    logits = torch.tensor([[12.0, 0.0]]).repeat(50, 1)
    assert rebalance(logits, strength=100).argmax(1).sum() == 0


def test_background_finds_a_bias_whatever_the_mix():
    bias = torch.tensor([2.0, 0.0, -1.0, -1.0, 0.0, 0.0])
    logits = clusters([200, 20, 20, 20, 20, 20], lead=9.0, noise=0.3)[2] + bias
    found = background(logits)
    torch.testing.assert_close(found - found.mean(), bias, atol=0.4, rtol=0)
