"""AdaFace's margin, augmentation and checkpoints, and fine-tuning from trained weights."""

import argparse
import itertools
import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

from benchmarks.face_plain import PlainHead
from common.config import config_from_recipe
from common.errors import UserError
from face import augmentation
from face.backbones import build_backbone
from face.heads import AdaFace, Head
from face.options import Config
from face.weights import init_head, load_trained

from ..processes import ROOT, assert_same_bits, checkpoint
from .conftest import train_here


def test_the_margin_is_the_papers_formula():
    head, labels = PlainHead(5, 4, AdaFace()).double(), torch.tensor([0, 3, 3, 4])
    mean, std = 20.0, 100.0
    for lengths in ([1e-4, 5, 40, 500], [30, 2, 9, 70]):
        directions = F.normalize(torch.randn(4, 4, dtype=torch.float64))
        logits, cosines = head.logits(directions * torch.tensor(lengths)[:, None], labels)
        clipped = np.clip(lengths, 0.001, 100)
        mean, std = 0.01 * clipped.mean() + 0.99 * mean, 0.01 * clipped.std(ddof=1) + 0.99 * std
        expected = 64 * cosines.detach().numpy()
        for row, label in enumerate(labels):
            quality = np.clip(0.333 * (clipped[row] - mean) / (std + 0.001), -1, 1)
            angle = np.clip(math.acos(expected[row, label] / 64) - 0.4 * quality, 0.001, 3.1406)
            expected[row, label] = 64 * (math.cos(angle) - 0.4 * (1 + quality))
        np.testing.assert_allclose(logits.detach(), expected, atol=1e-6)


def test_its_gradient_is_finite_on_the_centre_and_ignores_the_length():
    cosine, norms = torch.tensor([[1.0], [-1.0], [0.3]]), torch.full((3, 1), 30.0)
    AdaFace().true_logit(cosine.requires_grad_(), norms.requires_grad_()).sum().backward()
    assert cosine.grad.isfinite().all() and norms.grad is None


def test_each_augmentation_comes_with_its_chance_and_keeps_the_alignment():
    rng = np.random.default_rng(0)
    face = rng.integers(60, 160, (112, 112, 3), dtype=np.uint8)
    results = [augmentation.degrade(face, 0.2, rng) for _ in range(600)]
    assert np.mean([(each == face).all() for each in results]) == pytest.approx(0.8**3, abs=0.06)
    assert {(each.shape, each.dtype.name) for each in results} == {((112, 112, 3), "uint8")}
    for boxed in (augmentation._black_out(face, rng) for _ in range(50)):
        kept = boxed.any(2)
        assert (boxed[kept] == face[kept]).all() and kept.mean() > 0.19
        assert 0.72 < kept.any(0).sum() / kept.any(1).sum() < 1.39
    assert [Config(head=head).degrade_chance for head in ("adaface", "arcface")] == [0.2, 0]


class PublishedUnit(nn.Module):
    """In stock layers, under the published key names."""

    def __init__(self, inputs, width, stride):
        super().__init__()
        self.shortcut_layer = nn.MaxPool2d(1, stride)
        if inputs != width:
            shortcut = nn.Conv2d(inputs, width, 1, stride, bias=False)
            self.shortcut_layer = nn.Sequential(shortcut, nn.BatchNorm2d(width))
        self.res_layer = nn.Sequential(
            *(nn.BatchNorm2d(inputs), nn.Conv2d(inputs, width, 3, 1, 1, bias=False)),
            *(nn.BatchNorm2d(width), nn.PReLU(width)),
            *(nn.Conv2d(width, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)),
        )

    def forward(self, x):
        return self.res_layer(x) + self.shortcut_layer(x)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """An IR-18, and its checkpoint."""
    network, widths = nn.Sequential(), (64, 64, 128, 256, 512)
    stem = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.BatchNorm2d(64), nn.PReLU(64)
    units = [
        PublishedUnit(*sizes)
        for inputs, width in itertools.pairwise(widths)
        for sizes in ((inputs, width, 2), (width, width, 1))
    ]
    output = nn.BatchNorm2d(512), nn.Dropout(0.4), nn.Flatten(), nn.Linear(512 * 49, 16)
    network.input_layer, network.body = nn.Sequential(*stem), nn.Sequential(*units)
    network.output_layer = nn.Sequential(*output, nn.BatchNorm1d(16, affine=False))
    for tensor in network.state_dict().values():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1)
    state = {f"model.{key}": value for key, value in network.state_dict().items()}
    state |= {"head.kernel": torch.randn(16, 5), "head.t": torch.zeros(1)}
    state |= {"head.batch_mean": torch.tensor([17.0]), "head.batch_std": torch.tensor(3.0)}
    path = tmp_path_factory.mktemp("adaface") / "adaface_ir18.ckpt"
    torch.save({"state_dict": state, "epoch": 25, "hparams": argparse.Namespace(m=0.4)}, path)
    return network.eval(), path


def test_a_published_checkpoint_takes_rgb_where_it_took_bgr(published):
    network, path = published
    trained, rgb = load_trained(path), torch.rand(2, 3, 112, 112) * 2 - 1
    assert (trained.cfg.backbone, trained.cfg.embedding_size) == ("adaface_ir_18", 16)
    with torch.no_grad():
        ours = trained.model(rgb)
        torch.testing.assert_close(ours, network(rgb.flip(1)), rtol=1e-4, atol=1e-4)
        assert not torch.allclose(ours, network(rgb), rtol=1e-3, atol=1e-3)
    init_head(head := Head(5, 16, AdaFace()), path)
    assert (head.margin.mean.item(), head.margin.std.item()) == (17, 3)


@pytest.mark.parametrize(("name", "prefix"), [("a.pt", "net."), ("a.safetensors", "model.net.")])
def test_cvlfaces_copies_take_rgb_unless_a_flag_says_otherwise(
    published, name, prefix, tmp_path, caplog
):
    network, rgb, state = (
        published[0],
        torch.rand(1, 3, 112, 112),
        published[0].state_dict(prefix=prefix),
    )
    (torch.save if name.endswith(".pt") else save_file)(state, tmp_path / name)
    for colors, images in ((None, rgb), ("bgr", rgb.flip(1))):
        ours = load_trained(tmp_path / name, colors=colors).model(rgb)
        torch.testing.assert_close(ours, network(images), rtol=1e-4, atol=1e-4)
        assert f"takes {(colors or 'rgb').upper()}" in caplog.records[-1].message


def test_the_embedding_layer_starts_as_the_authors():
    linear = build_backbone("adaface_ir_18").output.linear
    assert linear.weight.std().item() == pytest.approx(0.0625, rel=0.01) and not linear.bias.any()


def test_fine_tuning_takes_the_files_network_and_freezes_what_is_named(people, trained, tmp_path):
    init = tmp_path / "start.pt"
    init.write_bytes(trained.read_bytes())
    flags = ["--cfg", "finetune", "--data", people, "--init", init, "--steps", 3]
    flags += ["--freeze", "stem", "body.0", "--out"]
    train_here(*flags, tmp_path / "straight")
    train_here(*flags, tmp_path / "resumed", "--max-steps", 1)
    init.unlink()
    train_here(*flags, tmp_path / "resumed")
    before, after = torch.load(trained)["model"], checkpoint(tmp_path / "resumed")
    assert_same_bits(after, checkpoint(tmp_path / "straight"), "model", "head")
    assert (after["config"]["backbone"], after["config"]["embedding_size"]) == ("tiny", 128)
    for name, value in after["model"].items():
        assert value.equal(before[name]) == bool(re.match(r"stem|body\.0", name)), name


def test_fine_tuning_takes_a_published_network_and_may_train_only_centres(
    people, published, tmp_path
):
    flags = ["--cfg", "finetune", "--data", people, "--batch-size", 2, "--out", tmp_path]
    with pytest.raises(UserError, match="Pass them as --init"):
        train_here(*flags)
    with pytest.raises(UserError, match=r"no stems\. Did you mean stem\?"):
        train_here(*flags, "--init", published[1], "--freeze", "stems")
    train_here(*flags, "--init", published[1], "--freeze", "backbone", "--max-steps", 2)
    stored = checkpoint(tmp_path)
    torch.testing.assert_close(stored["model"], load_trained(published[1]).model.state_dict())
    assert len(stored["optimizer"]["state"]) == 1


def test_the_transformer_recipe_drops_paths():
    cfg = config_from_recipe(Config, ROOT / "face/configs/ms1mv2_vit_s.py")
    blocks = build_backbone(cfg.backbone, cfg.embedding_size, drop_path=cfg.drop_path).timm.blocks
    assert blocks[-1].drop_path1.drop_prob == pytest.approx(0.1)
