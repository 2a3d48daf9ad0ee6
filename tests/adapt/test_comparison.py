import pytest
import torch

from domainbridge.adapt.comparison import Candidate, Reference, choose, score_candidates
from domainbridge.adapt.labels import hold_out

LABELS = torch.arange(200) % 4
HELD = torch.arange(200) < 40


def right_on(share, images=200):
    wrong = torch.arange(images) % 20 >= 20 * share
    return 5 * torch.eye(4)[(LABELS[:images] + wrong) % 4]


def scores(absent_share, **candidates):
    reference = Reference(torch.eye(4)[LABELS], torch.ones(200), HELD, absent_share)
    start = Candidate(right_on(0.8), right_on(0.8, 40), right_on(0.8))
    return score_candidates({"start": start, **candidates}, reference)


def test_a_model_that_only_memorised_loses():
    found = scores(
        0,
        student=Candidate(right_on(1), right_on(0.5, 40), right_on(0.8)),
        clip=Candidate(right_on(1), right_on(0.9, 40), right_on(0.8)),
    )
    assert found["clip"] == pytest.approx((1 + (36 + 10 * 0.8) / 50) / 2)
    assert choose(found, 200) == "clip"


def test_a_student_that_never_saw_most_classes_loses():
    models = {
        "student": Candidate(right_on(1), right_on(1, 40), None),
        "clip": Candidate(right_on(0.9), right_on(0.9, 40), right_on(0.8)),
    }
    assert choose(scores(0.6, **models), 200) == "clip"


def test_the_start_wins_a_near_tie():
    assert choose({"start": 0.99, "student": 1.0}, 200) == "start"
    assert choose({"start": 0.97, "student": 1.0}, 200) == "student"


def test_holding_out_takes_a_share_of_each_class_but_never_a_lone_image():
    labels = torch.tensor([0] * 100 + [1] * 20 + [2, 3, 4, 5, 6, 7])
    held = hold_out(labels, 0.2, seed=0)
    assert torch.bincount(labels[held], minlength=8).tolist() == [20, 4, 0, 0, 0, 0, 0, 0]
    assert not held.equal(hold_out(labels, 0.2, seed=1))
