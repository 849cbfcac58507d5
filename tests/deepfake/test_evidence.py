import numpy as np
import pytest
import torch
import torch.nn.functional as F

from common.formats.images import read_square
from common.weights import settle
from deepfake.augmentation import self_blend
from deepfake.inference.evidence import evidence_maps
from deepfake.model import build_normalize
from deepfake.options import Config
from deepfake.weights import build_network, load_trained
from tests.processes import run

from .test_encoder import AUTO


def test_on_an_encoder_with_a_linear_classifier_it_is_the_class_activation_map():
    cfg = Config(backbone="timm/test_vit", network="backbone", image_size=64, **AUTO)
    model, images = build_network(settle(cfg)), torch.randn(3, 3, 64, 64)
    evidence, last = evidence_maps(model.eval(), images), model.plain_classifier
    (final,) = model.backbone(images, ["final"])
    activation = torch.einsum("c,bchw->bhw", last.weight[1] - last.weight[0], final)
    expected = F.interpolate(activation[:, None], (64, 64), mode="bilinear")[:, 0]
    torch.testing.assert_close(evidence * 64**2, expected, atol=1e-5, rtol=1e-4)
    log_odds = (model(images) - last.bias).diff()[:, 0]
    torch.testing.assert_close(evidence.sum((1, 2)), log_odds, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("network", ["full", "backbone", "trunk"])
def test_the_evidence_follows_a_mark_wherever_it_is(network):
    def marked(count):
        """Smooth pictures. Every second has a square of noise, anywhere but at the border."""
        images = F.interpolate(torch.randn(count, 3, 4, 4), (64, 64), mode="bilinear")
        masks = torch.zeros(count, 64, 64)
        for mask, (top, left) in zip(masks[1::2], torch.randint(12, 36, (count, 2)), strict=False):
            mask[top : top + 16, left : left + 16] = 1
        return images + masks[:, None] * torch.randn_like(images), masks

    small = {"attention_layer": "b3", "width": 4, "dropout": 0.0, "map_dropout": 0.0}
    model = build_network(Config(backbone="tiny", network=network, **small))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(60):
        optimizer.zero_grad()
        F.cross_entropy(model(marked(8)[0]), torch.arange(8) % 2).backward()
        optimizer.step()
    images, masks = (each[1::2] for each in marked(40))
    for_fake = evidence_maps(model.eval(), images).relu()

    def share(masks):
        return ((for_fake * masks).sum((1, 2)) / for_fake.sum((1, 2))).mean()

    assert share(masks) > 5 * masks.mean()
    assert share(masks) > 1.3 * share(masks.roll(1, 0))  # and not just in the middle


@pytest.mark.slow
def test_on_self_blends_of_real_faces_the_evidence_lies_in_the_mask(real_data, tmp_path):
    swaps = real_data / "deepfake/sdfvd"
    blends = ["--self-blend", "--real-only", "--steps", 60, "--data", swaps / "train"]
    run("deepfake/train.py", "--cfg", "finetune", *blends, "--out", tmp_path, timeout=1800)
    model, cfg, *_ = load_trained(tmp_path / "checkpoints/last.pt")
    rng, inside, areas = np.random.default_rng(0), [], []
    for file in sorted(swaps.glob("test/real/*/*.jpg"))[::4]:
        _, blend, mask = self_blend(read_square(file, cfg.input_size), 1.3, rng)
        for_fake = evidence_maps(model, build_normalize()(torch.from_numpy(blend[None])))[0].relu()
        region = mask > 0.1 * mask.max()
        inside.append(for_fake[region].sum() / for_fake.sum())
        areas.append(region.mean())
    assert np.mean(inside) > 2 * np.mean(areas)
