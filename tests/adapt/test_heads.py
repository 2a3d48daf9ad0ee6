import torch
import torch.nn.functional as F

from domainbridge.adapt.classifier import linear_head
from domainbridge.adapt.heads import ResidualHead, fit_head
from domainbridge.adapt.sparing import spare_absent
from tests.clusters import accuracy, clusters


def rough_head(points, labels):
    """Class means under noise: right about most images, as a model from another domain is."""
    means = F.one_hot(labels).float().T @ points / torch.bincount(labels)[:, None]
    noise = torch.randn(means.shape, generator=torch.Generator().manual_seed(1))
    return linear_head(0.05 * (means + 2.8 * noise))


def test_the_merged_head_equals_the_residual_one():
    points, labels, _ = clusters([10, 10, 10])
    head = ResidualHead.centred(rough_head(points, labels), points, labels)
    head.change.data.normal_(generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(head.merged()(points), head(points), atol=1e-4, rtol=0)


def test_fitting_a_third_of_the_classes_does_not_erase_the_rest():
    points, labels, _ = clusters([60] * 9)
    start, seen, absent = rough_head(points, labels), labels < 3, torch.arange(9) >= 3
    fitted = fit_head(start, points[seen], F.one_hot(labels[seen], 9).float(), stiffness=0.1)
    spared = spare_absent(start, fitted, points[seen], labels[seen], absent, start(points[seen]))
    assert accuracy(start(points[seen]), labels[seen]) < 0.9
    assert accuracy(spared(points[seen]), labels[seen]) > 0.97
    assert accuracy(fitted(points), labels) < accuracy(start(points), labels)
    assert accuracy(spared(points), labels) > accuracy(start(points), labels) - 0.01
