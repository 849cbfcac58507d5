import dataclasses
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from common.errors import UserError
from tests.processes import run
from tests.reference import assert_matches, numbers
from video_ssl.collapse import CollapseWatch
from video_ssl.goca import EmbeddingQueue, SwappedPrediction, prototype_spread_loss
from video_ssl.metrics import count_used
from video_ssl.options import Config
from video_ssl.sinkhorn import assign
from video_ssl.train import build_optimizer
from video_ssl.weights import build_backbone, build_network, read_prototypes, spread

REFERENCE = {name: torch.tensor(value).float() for name, value in numbers("video_ssl").items()}
PROTOTYPES, EMBEDDINGS = REFERENCE["prototypes"], REFERENCE["embeddings"]


def test_the_assignments_are_the_reference_numbers():
    rgb, flow = EMBEDDINGS[:, 0] @ PROTOTYPES.T
    assert_matches(assign(rgb, 0.02), REFERENCE["sinkhorn/plain"])
    prior = assign(flow, 0.02)
    assert_matches(assign(rgb, 0.02, prior, prior_epsilon=0.03), REFERENCE["sinkhorn/guided"])
    released = assign(rgb, 0.02, prior, 0.03, released_sign=True)
    assert_matches(released, REFERENCE["sinkhorn/guided_released"])
    assert_matches(prototype_spread_loss(PROTOTYPES), REFERENCE["prototype_loss"])


@pytest.mark.parametrize(
    ("name", "criterion"),
    [
        ("rgb", SwappedPrediction("rgb")),
        ("mixed", SwappedPrediction("mixed")),
        ("independent", SwappedPrediction("independent")),
        ("guided", SwappedPrediction()),
        ("guided_two_cycles", SwappedPrediction(cycles=2)),
        ("guided_released", SwappedPrediction(released_sign=True)),
        ("guided_queue", SwappedPrediction()),
    ],
)
def test_losses_and_gradients_are_the_reference_numbers(name, criterion):
    embeddings = EMBEDDINGS.clone().requires_grad_()
    queued = REFERENCE["queue"] @ PROTOTYPES.T if name == "guided_queue" else None
    loss = criterion(embeddings[: 1 if name == "rgb" else 2] @ PROTOTYPES.T, queued)
    loss.backward()
    assert_matches(loss, REFERENCE[f"loss/{name}"])
    assert_matches(embeddings.grad, REFERENCE[f"grad/{name}"])


def test_the_queue_joins_once_it_is_full_and_keeps_the_newest_first():
    queue = EmbeddingQueue(torch.zeros(2, 2, 16, 16))
    for older in reversed(REFERENCE["queue"].chunk(2, dim=2)):
        assert queue.share() is None
        queue.push(older)
    assert torch.equal(queue.share(), REFERENCE["queue"])
    queue.push(EMBEDDINGS[:, :2])
    assert torch.equal(queue.share(), REFERENCE["queue_after"])


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_ranks_assign_as_one_does_the_joined_batch_in_seven_collectives(ranks):
    assert run("-m", "tests.video_ssl.on_ranks", ranks=ranks).count("holds on rank") == ranks


@given(st.integers(1, 9), st.integers(1, 9), st.floats(0.005, 1), st.integers(1, 4))
def test_sinkhorn_equals_the_plain_scaling_in_double_precision(samples, count, epsilon, rounds):
    scores = torch.rand(samples, count, generator=torch.Generator().manual_seed(samples)) * 2 - 1
    plain = (scores.double() / epsilon).exp()
    for _ in range(rounds):
        plain /= count * plain.sum(0)
        plain /= samples * plain.sum(1, keepdim=True)
    assert_matches(assign(scores, epsilon, iterations=rounds), samples * plain)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("released_sign", [False, True])
def test_a_sharp_assignment_stays_finite_under_autocast(dtype, released_sign):
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        rgb, flow = EMBEDDINGS[:, 0] @ PROTOTYPES.T
        prior = assign(flow, 0.005)
        prior[:, 0] = 0  # a prototype that no sample wants
        guided = assign(rgb, 0.005, prior.to(dtype), released_sign=released_sign)
    assert (rgb.dtype, guided.dtype) == (dtype, torch.float32)
    torch.testing.assert_close(guided.sum(1), torch.ones(8))


def test_spreading_finds_the_simplex_and_parts_the_papers_prototypes():
    corners = spread(F.normalize(torch.randn(4, 3), dim=1))
    assert prototype_spread_loss(corners) == pytest.approx(1 - 1 / 3, abs=0.01)
    random = F.normalize(torch.randn(1000, 128), dim=1)
    assert prototype_spread_loss(random) > 1.27
    assert prototype_spread_loss(spread(random)) < 1.15


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (np.ones((3, 2)), r"\(3, 2\), not \(2, 3\)"),
        (np.zeros((2, 3)), "zero or not finite"),
        (np.array([{}]), "not an array of numbers"),
    ],
)
def test_a_bad_file_of_prototypes_is_named(content, message, tmp_path):
    np.save(tmp_path / "p.npy", content)
    with pytest.raises(UserError, match=rf"p\.npy.*{message}"):
        read_prototypes(tmp_path / "p.npy", 2, 3)


def test_the_prototypes_in_use_are_counted():
    assert count_used(torch.eye(9)[[1, 4, 4, 7]].view(2, 2, 9)) == 3


def first_verdict(losses, embeddings, **options):
    cfg = Config(prototypes=12, log_every=10, **options)
    watch = CollapseWatch(cfg, len(losses), torch.device("cpu"))
    for done, loss in enumerate(losses, 1):
        watch.observe(torch.tensor(loss), embeddings)
        if verdict := watch.verdict(done):
            return done, verdict
    return None


def test_a_collapse_is_a_loss_that_stays_uniform_or_embeddings_without_rank():
    spread, uniform = torch.eye(8).expand(2, 2, 8, 8), math.log(12)
    assert not first_verdict([3.0] * 100 + [uniform] * 60 + [2.0] * 340, spread)
    done, verdict = first_verdict([uniform] * 500, spread)
    assert 100 <= done <= 130 and "ln 12" in verdict and "--color-jitter 0" in verdict
    assert first_verdict([2.0] * 460 + [uniform] * 40, spread)[0] == 500
    assert first_verdict([uniform / 2] * 500, spread, loss_scale=0.5)
    assert not first_verdict([uniform] * 500, spread, anyway=True)
    one_view_flat = torch.stack([spread[0], spread[0, :, :1].expand(2, 8, 8)])
    done, verdict = first_verdict([2.0] * 500, one_view_flat, color_jitter=0, grey=0)
    assert done == 100 and "one embedding" in verdict and "--lr" in verdict


def test_larc_takes_the_plain_formulas_steps():
    ours = torch.nn.ParameterList(
        [torch.randn(4, 3), torch.zeros(3), torch.randn(2), torch.randn(2)]
    )
    plain = [weight.detach().clone() for weight in ours]
    larc = build_optimizer(Config(weight_decay=0.1), ours)
    sgd = torch.optim.SGD(plain, 0.5, momentum=0.9)
    larc.param_groups[0]["lr"] = 0.5
    for _ in range(3):
        gradients = [torch.randn(4, 3), torch.randn(3), torch.zeros(2)]  # the last has none
        for weight, w, g in zip(ours, plain, gradients, strict=False):
            weight.grad, w.grad = g.clone(), g + 0.1 * w
            if w.norm() and g.norm():
                w.grad = (g + 0.1 * w) * 0.001 * w.norm() / (g.norm() + 0.1 * w.norm() + 1e-8)
        larc.step()
        sgd.step()
        torch.testing.assert_close(list(ours), plain)


@pytest.mark.parametrize(("name", "grid", "size"), [("r2plus1d_18", 2, 2048), ("s3d", 1, 1024)])
def test_the_backbones_are_torchvisions(name, grid, size):
    from torchvision.models import video

    cfg, clips = Config(backbone=name, pooling_grid=grid), torch.randn(1, 3, 8, 32, 32)
    torch.manual_seed(0)
    ours = build_backbone(dataclasses.replace(cfg, s3d_form="torchvision"), "rgb").eval()
    torch.manual_seed(0)
    theirs, seen = getattr(video, name)().eval(), []
    last = theirs.layer4 if name == "r2plus1d_18" else theirs.features
    last.register_forward_hook(lambda *call: seen.append(call[2]))
    theirs.avgpool = torch.nn.AdaptiveAvgPool3d(1)
    theirs(clips)
    assert ours(clips).shape == (1, size)
    torch.testing.assert_close(
        ours(clips), F.adaptive_avg_pool3d(seen[0], (1, grid, grid)).flatten(1)
    )
    assert {m.momentum for m in ours.modules() if hasattr(m, "momentum")} == {0.1}
    assert build_backbone(cfg, "flow").eval()(clips[:, :2]).shape == (1, size)


@pytest.mark.parametrize(
    ("mode", "shared"), [("average", True), ("guided", True), ("guided", False)]
)
def test_each_clip_gets_the_embedding_that_it_would_get_alone(mode, shared):
    model = build_network(Config(mode=mode, backbone="tiny", hidden_size=8, shared_head=shared))
    clips = {
        name: [torch.randint(256, (3, n, t, 16, 16, c)).byte() for n, t in ((2, 4), (1, 2))]
        for name, c in (("rgb", 3), ("flow", 2))
    }
    embeddings = model.eval()(clips)
    alone = [model.backbones[name](model.normalize[name](clips[name][1][:1, 0])) for name in clips]
    features = [sum(alone) / 2] if mode == "average" else alone
    expected = [F.normalize(model.heads[0 if shared else i](f)) for i, f in enumerate(features)]
    torch.testing.assert_close(embeddings[:, 2, 0], torch.cat(expected))
