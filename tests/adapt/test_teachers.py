import torch

from domainbridge.adapt.teachers import reads_names, weigh_teachers
from domainbridge.core.graph import joint_space
from tests.clusters import clusters

COUNTS = [30] * 8
POINTS, _, CLIP = clusters(COUNTS, lead=6.0)
POINTS = joint_space([(POINTS, 1.0)])
GOOD = clusters(COUNTS, seed=1, lead=4.0, noise=1.0)[2]
NOISE = clusters(COUNTS, seed=2, lead=0.0, noise=4.0)[2]


def test_a_useless_source_gets_no_say_beside_a_good_one():
    panel = weigh_teachers(CLIP, True, [NOISE, GOOD], POINTS)
    assert (panel.clip, panel.sources) == (1, [0, 1])
    assert "Source model 1" in panel.notes[0]
    torch.testing.assert_close(panel.logits(CLIP, [NOISE, GOOD]), panel.logits(CLIP, [GOOD, GOOD]))


def test_a_much_better_source_outweighs_a_fair_one():
    best = clusters(COUNTS, seed=3, lead=5.5, noise=0.3)[2]
    fair, better = weigh_teachers(CLIP, True, [GOOD, best], POINTS).sources
    assert 0 < fair < 0.7 < better == 1


def test_the_source_leads_when_clip_cannot_read_the_names():
    panel = weigh_teachers(CLIP.roll(1, 1), False, [GOOD], POINTS)
    assert (panel.clip, panel.sources) == (0, [1])


def test_a_source_with_its_classes_in_another_order_is_reported():
    panel = weigh_teachers(CLIP, True, [3 * GOOD.roll(1, 1)], POINTS)
    assert (panel.clip, panel.sources) == (1, [0])
    assert "order of its classes" in panel.notes[0]


def test_names_are_unreadable_if_alike_or_worse_than_no_name():
    low, high = torch.full([len(CLIP)], -5.0), torch.full([len(CLIP)], 50.0)
    assert reads_names(CLIP, low)
    assert not reads_names(CLIP, high)
    assert not reads_names(0.05 * CLIP + torch.arange(8) / 4, low)
    assert reads_names(10 * torch.eye(8)[[0] * len(CLIP)], low)
