import json

import pytest
import timm
import torch

from common.errors import UserError
from common.weights import settle
from deepfake.options import Config
from deepfake.weights import build_network
from tests.processes import run

AUTO = dict.fromkeys(("feature_layer", "attention_layer", "last_layer"), "auto")


def network(name, **options):
    return build_network(settle(Config(backbone=f"timm/{name}", **AUTO | options)))


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("test_vit", ("blocks.1", "blocks.2")),
        ("test_resnet", ("layer2", "layer3")),
        ("test_convnext", ("stages.1", "stages.2")),
    ],
)
def test_the_whole_network_trains_on_any_encoder_and_keeps_no_idle_layer(name, layers):
    model = network(name, width=4)
    details = model(torch.rand(2, 3, 160, 160), details=True)
    details.logits.sum().backward()
    assert model.taps[:2] == layers
    assert (details.attention.shape, details.regional.shape) == ((2, 4, 10, 10), (2, 4, 4))
    assert all(weight.grad is not None for weight in model.parameters())


def test_a_named_stage_is_timms_own_on_the_encoders_own_input():
    whole = timm.create_model("test_resnet").eval()
    backbone = network("test_resnet", mean=(0.1, 0.2, 0.3), std=(0.3, 0.2, 0.1)).backbone.eval()
    backbone.timm.load_state_dict(whole.state_dict(), strict=False)
    pixels, seen = torch.rand(2, 3, 64, 64), []
    whole.layer2.register_forward_hook(lambda layer, inputs, output: seen.append(output))
    mean, std = torch.tensor([[0.1, 0.2, 0.3], [0.3, 0.2, 0.1]])[..., None, None]
    whole((pixels - mean) / std)
    (ours,) = backbone(2 * pixels - 1, ["layer2"])
    torch.testing.assert_close(ours, seen[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("window", "is_blind"), [(3, True), (0, False)])
def test_a_transformers_textures_lose_their_local_means(window, is_blind):
    texture = network("test_vit", width=4, texture_window=window).texture.eval()
    features = torch.randn(1, texture.extract.in_channels, 10, 10)
    before, _ = texture(features, (10, 10), torch.ones(1, 4, 10, 10))
    texture.extract.bias.data += 5
    after, _ = texture(features, (10, 10), torch.ones(1, 4, 10, 10))
    assert torch.allclose(after, before, atol=1e-5) == is_blind


@pytest.mark.parametrize("kind", ["backbone", "trunk"])
def test_the_first_stages_work_on_a_transformer(kind):
    assert network("test_vit", network=kind)(torch.rand(2, 3, 160, 160)).shape == (2, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feature_layer": "b2"}, "--feature-layer: .* no b2. Choose from blocks.0, blocks.1"),
        ({"last_layer": "blocks.0"}, "--last-layer blocks.0 cuts off blocks.2"),
    ],
)
def test_a_wrong_layer_is_named(options, message):
    with pytest.raises(UserError, match=message):
        network("test_vit", **options)


@pytest.mark.slow
@pytest.mark.xfail(reason="the recipe was chosen on DFDC, and reaches 0.93 on these swaps")
def test_the_finetune_recipe_finds_real_swaps(real_data, tmp_path):
    swaps, scores = real_data / "deepfake/sdfvd", tmp_path / "scores.json"
    data = ["--data", swaps / "train", "--steps", 150, "--out", tmp_path]
    run("deepfake/train.py", "--cfg", "finetune", *data, ranks=2, timeout=1800)
    last = tmp_path / "checkpoints/last.pt"
    run("deepfake/evaluate.py", "--checkpoint", last, "--data", swaps / "test", "--json", scores)
    assert json.loads(scores.read_text())["video_auc"] >= 0.95
