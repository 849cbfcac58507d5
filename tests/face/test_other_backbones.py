"""InsightFace's iResNets, and timm's networks."""

import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F

from common.errors import UserError
from face.backbones import build_backbone
from face.weights import load_model, load_trained
from tests.processes import checkpoint

from .conftest import train_here


class IResNetFile(dict):
    """Computes an iResNet as a plain formula, and makes up each weight under its published key."""

    def new(self, key, *shape, low=-1.0):
        return self.setdefault(key, torch.empty(shape).uniform_(low, 1))

    def conv(self, x, key, outputs, size, stride=1):
        weight = self.new(f"{key}.weight", outputs, x.shape[1], size, size)
        return F.conv2d(x, weight.div_(weight[0].numel() ** 0.5), None, stride, size // 2)

    def norm(self, x, key):
        names = {"running_mean": -1, "running_var": 0.5, "weight": 0.5, "bias": -1}
        return F.batch_norm(
            x, *(self.new(f"{key}.{n}", x.shape[1], low=v) for n, v in names.items())
        )

    def prelu(self, x, key):
        return F.prelu(x, self.new(f"{key}.weight", x.shape[1]))

    def embed(self, x, units):
        x = self.prelu(self.norm(self.conv(x, "conv1", 64, 3), "bn1"), "prelu")
        for stage, (count, width) in enumerate(zip(units, (64, 128, 256, 512), strict=True), 1):
            for unit in range(count):
                at = f"layer{stage}.{unit}"
                y = self.conv(self.norm(x, f"{at}.bn1"), f"{at}.conv1", width, 3)
                y = self.prelu(self.norm(y, f"{at}.bn2"), f"{at}.prelu")
                y = self.norm(self.conv(y, f"{at}.conv2", width, 3, 1 if unit else 2), f"{at}.bn3")
                if not unit:
                    x = self.norm(
                        self.conv(x, f"{at}.downsample.0", width, 1, 2), f"{at}.downsample.1"
                    )
                x = x + y
        x = self.norm(x, "bn2").flatten(1)
        x = F.linear(x, self.new("fc.weight", 16, x.shape[1]).div_(100), self.new("fc.bias", 16))
        return self.norm(x, "features")


@pytest.mark.parametrize("key", [None, "state_dict_backbone"])
def test_an_iresnet_file_is_recognised_and_gives_its_embeddings(tmp_path, key):
    file, faces = IResNetFile(), torch.randn(2, 3, 112, 112)
    expected = file.embed(faces, (2, 2, 2, 2))
    torch.save({key: dict(file)} if key else dict(file), tmp_path / "backbone.pth")
    model, cfg, _ = load_trained(tmp_path / "backbone.pth")
    assert (cfg.backbone, cfg.embedding_size) == ("iresnet_18", 16)
    torch.testing.assert_close(model(faces), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("depth", "millions"), [(18, 24.0), (34, 34.1), (50, 43.6), (100, 65.2)])
def test_iresnets_have_their_known_sizes(depth, millions):
    with torch.device("meta"):
        model = build_backbone(f"iresnet_{depth}")
    assert round(sum(map(torch.numel, model.parameters())) / 1e6, 1) == millions


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_timm_backbone_starts_from_its_own_file_trains_and_loads(people, tmp_path, name):
    weights = timm.create_model(name).state_dict()
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    flags = ["--backbone", f"timm/{name}", "--init", tmp_path / "model.safetensors", "--lr", 0]
    train_here(*flags, "--data", people, "--steps", 1, "--out", tmp_path)
    first = next(iter(weights))
    assert torch.equal(checkpoint(tmp_path)["model"][f"timm.{first}"], weights[first])
    assert load_model(tmp_path / "checkpoints/last.pt")(torch.zeros(1, 3, 112, 112)).shape == (
        1,
        128,
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--backbone", "timm/resnet_18"], "timm has no resnet_18. Did you mean resnet18?"),
        (["--backbone", "ir50"], "Did you mean ir_50?"),
        (["--pretrained"], "--pretrained is for timm backbones"),
    ],
)
def test_a_wrong_backbone_is_named(people, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        train_here(*flags, "--data", people, "--out", tmp_path)
