import random

import pytest
import torch
import torch.nn.functional as F

from deepfake import agda
from deepfake.independence import IndependenceLoss, regional_features
from tests.reference import assert_matches, numbers

REFERENCE = {key: torch.from_numpy(value) for key, value in numbers("deepfake").items()}


@pytest.mark.parametrize("training", [True, False])
def test_the_independence_loss_matches_the_authors_step(training):
    features = REFERENCE["ril/features"].clone().requires_grad_()
    attention = REFERENCE["ril/attention"].clone().requires_grad_()
    independence = IndependenceLoss(4, 6, class_margins=(0.2, -3.0)).train(training)
    independence.centres.copy_(REFERENCE["ril/centres_before"])
    loss = independence(regional_features(features, attention), REFERENCE["ril/labels"])
    loss.backward()
    assert_matches(loss, REFERENCE["ril/loss"])
    assert_matches(features.grad, REFERENCE["ril/grad_features"])
    assert_matches(attention.grad, REFERENCE["ril/grad_attention"])
    centres = "ril/centres_after" if training else "ril/centres_before"
    assert_matches(independence.centres, REFERENCE[centres])


def test_coinciding_centres_have_a_finite_gradient():
    regional = F.normalize(torch.randn(3, 4, 5), dim=2).requires_grad_()
    loss = IndependenceLoss(4, 5)(regional, torch.tensor([1, 3, 4]))  # no real face moves them
    loss.backward()
    assert loss.item() == pytest.approx(6 * 0.8 / (4 * 0.05))
    assert regional.grad.isfinite().all()


def test_agda_matches_the_authors_images():
    images, region = REFERENCE["agda/images"], REFERENCE["agda/map"]
    assert_matches(
        agda.soft(images, region, 0.5, 4, agda.Settings(noise=0)), REFERENCE["agda/soft"]
    )
    assert_matches(agda.hard(images, region, 0.5), REFERENCE["agda/hard"])
    assert_matches(agda.pointwise(images, region, 11, 7, 2), REFERENCE["agda/pointwise"])


@pytest.mark.parametrize("mode", ["soft", "hard", "mix", "pointwise"])
def test_agda_changes_the_drawn_region_and_nothing_else(mode):
    images = torch.randn(8, 3, 33, 33)
    attention = torch.eye(33)[[8, 24]][None, :, :, None].expand(8, 2, 33, 33)  # a row for each map
    degraded, drawn = agda.augment(images, attention, mode)
    changed_rows = ((degraded - images).abs() > 1e-5).any(3).any(1)
    assert torch.equal(changed_rows, attention[torch.arange(8), drawn, :, 0] > 0)


def test_mix_erases_some_batches_and_blurs_the_others():
    random.seed(0)
    ones = torch.ones(1, 3, 16, 16)
    erased = [not agda.augment(ones, ones, "mix")[0].any() for _ in range(100)]
    assert 35 < sum(erased) < 65


def test_maps_are_drawn_by_the_root_of_their_sum():
    attention = torch.tensor([0.0, 3, 8, 15]).view(1, 4, 1, 1).expand(20_000, 4, 1, 1)
    _, drawn = agda.draw_region(attention, (1, 1))
    assert (drawn.bincount() / 20_000).tolist() == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.015)


def test_match_leaves_out_the_drawn_map_but_counts_it():
    moved = torch.tensor([[[3.0, 4], [6, 8]], [[0, 1], [0, 0]]], requires_grad=True)
    loss = agda.match_loss(torch.zeros(2, 2, 2), moved, torch.tensor([1, 0]))
    loss.backward()
    assert loss == 5 / 4
    assert moved.grad.isfinite().all()
