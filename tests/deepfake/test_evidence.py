import pytest
import torch
import torch.nn.functional as F

from common.weights import settle
from deepfake.inference.evidence import evidence_maps
from deepfake.options import Config
from deepfake.weights import build_network, load_model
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
    from experiments.deepfake_swaps import evidence_in_masks, frames_of

    swaps = real_data / "deepfake/sdfvd"
    blends = ["--self-blend", "--real-only", "--augmented-weight", 0, "--data", swaps / "train"]
    run("deepfake/train.py", "--cfg", "finetune", *blends, "--out", tmp_path, ranks=2)
    model = load_model(tmp_path / "checkpoints/last.pt")
    found = evidence_in_masks(model, frames_of(swaps / "test", 224))
    assert found["evidence_in_mask"] > 2 * found["mask_area"]
