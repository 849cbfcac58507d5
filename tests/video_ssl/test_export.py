import pytest
import torch
from torch import nn

from common.config import load_config
from tests.exports import exported
from video_ssl import export
from video_ssl.finetune import finetune
from video_ssl.model import pool
from video_ssl.options import FinetuneConfig
from video_ssl.weights import load_model, load_trained

from .conftest import train_here


def test_an_export_holds_one_backbone_and_its_input(trained, tmp_path):
    flow = load_model(trained, modality="flow")
    metadata, _ = exported(export, trained, tmp_path, flow, "--modality", "flow")
    assert metadata["preprocessing"]["shape"] == [2, 4, 24, 24]
    assert metadata["preprocessing"]["flow"] == {"method": "dis", "short_side": 32}
    loaded = load_trained(tmp_path / "net.safetensors")
    assert (loaded.model.modalities, loaded.flow) == (("flow",), ("dis", 32))
    torch.testing.assert_close(loaded.model.backbones["flow"].state_dict(), flow.state_dict())


def test_a_fine_tuned_model_exports_its_classifier_behind_max_pooling(videos, tmp_path):
    train_here("--data", videos, "--pooling", "max", "--max-steps", 0, "--out", tmp_path / "a")
    flags = ["--init", tmp_path / "a/checkpoints/last.pt", "--data", videos, "--steps", 1]
    flags += ["--batch-size", 6, "--device", "cpu", "--out", tmp_path / "b"]
    finetune(load_config(FinetuneConfig, args=list(map(str, flags))))
    model = load_trained(last := tmp_path / "b/checkpoints/last.pt").model
    metadata, _ = exported(export, last, tmp_path, nn.Sequential(model.backbones.rgb, model.head))
    assert metadata["classes"] == sorted(path.name for path in videos.glob("videos/train/[!.]*"))


@pytest.mark.parametrize("grid", [1, 2, 3])
@pytest.mark.parametrize("size", [(1, 1), (4, 4), (7, 5)])
def test_the_exportable_pooling_is_torchs_adaptive_one(grid, size):
    features = torch.randn(2, 3, 4, *size)
    for name, layer in (("average", nn.AdaptiveAvgPool3d), ("max", nn.AdaptiveMaxPool3d)):
        expected = layer((1, grid, grid))(features).flatten(1)
        torch.testing.assert_close(pool(features, name, grid), expected)
