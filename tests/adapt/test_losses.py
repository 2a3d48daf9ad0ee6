from math import log

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from domainbridge.adapt import losses

UNIFORM = torch.tensor([0.5, 0.5])


def logits_of(*rows):
    return torch.tensor(rows).log()


def test_gce_by_hand():
    logits, labels = logits_of([0.25, 0.75], [0.64, 0.36]), torch.tensor([0, 0])
    # (1 − √0.25) / 0.5 = 1 and (1 − √0.64) / 0.5 = 0.4
    assert losses.generalised_cross_entropy(logits, labels, 0.5).item() == pytest.approx(0.7)
    plain = -(log(0.25) + log(0.64)) / 2
    assert losses.generalised_cross_entropy(logits, labels, 0).item() == pytest.approx(plain)


def test_gce_learns_less_from_a_label_that_looks_wrong():
    logits = logits_of([0.001, 0.999]).requires_grad_()
    pulls = [
        torch.autograd.grad(losses.generalised_cross_entropy(logits, torch.tensor([0]), q), logits)
        for q in (0, 0.7)
    ]
    assert (pulls[1][0] / pulls[0][0])[0, 0].item() == pytest.approx(0.001**0.7, rel=1e-3)


def test_mutual_information_by_hand():
    sure, unsure = torch.eye(2), torch.full((2, 2), 0.5)
    assert losses.mutual_information(sure, sure).item() == pytest.approx(log(2))
    assert losses.mutual_information(sure, unsure).item() == pytest.approx(0, abs=1e-6)
    # The joint [[0.5, 0], [0.25, 0.25]] symmetrises to [[0.5, 0.125], [0.125, 0.25]].
    expected = 0.5 * log(0.5 / 0.625**2) + 0.25 * log(0.125 / (0.625 * 0.375))
    expected += 0.25 * log(0.25 / 0.375**2)
    mixed = torch.tensor([[1.0, 0.0], [0.5, 0.5]])
    assert losses.mutual_information(sure, mixed).item() == pytest.approx(expected, rel=1e-5)


@given(st.integers(0, 1000), st.integers(1, 9), st.integers(2, 6))
def test_mutual_information_is_symmetric_and_bounded(seed, images, classes):
    random = torch.Generator().manual_seed(seed)
    first, second = (4 * torch.randn(2, images, classes, generator=random)).softmax(2)
    value = losses.mutual_information(first, second).item()
    assert value == pytest.approx(losses.mutual_information(second, first).item(), abs=1e-5)
    assert -1e-5 <= value <= log(classes) + 1e-5


def test_the_classes_in_play_are_the_likeliest_in_their_own_order(monkeypatch):
    monkeypatch.setattr(losses, "MIN_CLASSES_IN_PLAY", 1)
    batch = torch.tensor([[0.0, 0.3, 0.1, 0.0, 0.6], [0.0, 0.0, 0.1, 0.5, 0.4]])
    assert losses.classes_in_play(batch, per_image=1).tolist() == [3, 4]
    assert losses.classes_in_play(batch, per_image=2).tolist() == [1, 2, 3, 4]
    assert losses.classes_in_play(batch, per_image=9).tolist() == [0, 1, 2, 3, 4]


def test_among_many_classes_mutual_information_is_close_to_that_of_the_whole_joint(monkeypatch):
    random = torch.Generator().manual_seed(0)
    truth = 12.0 * torch.eye(1000)[torch.randint(1000, (64,), generator=random)]
    logits = (truth + torch.randn(2, 64, 1000, generator=random)).requires_grad_()

    def measured():
        value = losses.mutual_information(*logits.softmax(2))
        return value.item(), torch.autograd.grad(value, logits)[0].flatten()

    pooled = measured()
    monkeypatch.setattr(losses, "MIN_CLASSES_IN_PLAY", 1000)
    whole = measured()
    assert 0.99 * whole[0] < pooled[0] < whole[0]
    assert torch.cosine_similarity(pooled[1], whole[1], dim=0) > 0.99


def test_balance_is_the_papers_term_under_a_uniform_prior_and_zero_at_the_prior():
    probabilities = torch.tensor([[0.9, 0.1], [0.7, 0.3]])
    paper = 0.8 * log(0.8) + 0.2 * log(0.2)
    assert losses.balance(probabilities, UNIFORM).item() == pytest.approx(paper + log(2))
    assert losses.balance(probabilities, torch.tensor([0.8, 0.2])).item() == pytest.approx(
        0, abs=1e-6
    )


def test_information_maximisation_by_hand():
    value = losses.information_maximisation(logits_of([0.9, 0.1], [0.1, 0.9]), UNIFORM)
    assert value.item() == pytest.approx(-0.9 * log(0.9) - 0.1 * log(0.1), rel=1e-5)


def test_denoising_by_hand():
    teacher, source, student = logits_of([1.0, 1.0]), logits_of([4.0, 1.0]), logits_of([1.0, 2.0])
    assert losses.denoise(teacher, source, student, 1, 1)[0].tolist() == pytest.approx(
        [1 / 9, 8 / 9]
    )
    assert losses.denoise(teacher, source, student, 0.5, 0)[0].tolist() == pytest.approx(
        [1 / 3, 2 / 3]
    )


def test_prode_terms_by_hand():
    logits, proxy = logits_of([0.8, 0.2], [0.2, 0.8]), torch.eye(2)
    terms = {name: term.item() for name, term in losses.prode_terms(logits, proxy, UNIFORM).items()}
    information = 0.8 * log(0.4 / 0.25) + 0.2 * log(0.1 / 0.25)
    expected = {"agreement": -information, "balance": 0, "pseudo_label": -log(0.8)}
    assert terms == pytest.approx(expected, abs=1e-6)
    divergence = losses.prode_terms(logits, proxy, UNIFORM, mi=False)["agreement"]
    assert divergence.item() == pytest.approx(-log(0.8))
