import pytest

from deepfake import export
from deepfake.weights import load_model, load_trained
from tests.exports import exported

from .conftest import train_here


@pytest.mark.slow
def test_an_export_holds_the_network_its_input_and_its_classes(trained, tmp_path):
    metadata, _ = exported(export, trained, tmp_path, load_model(trained))
    assert metadata["classes"] == load_trained(tmp_path / "net.safetensors").classes
    assert metadata["classes"] == ["real", "fake"]
    assert metadata["preprocessing"]["shape"] == [3, 64, 64]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["ffpp_efficientnet_b4", "ffpp_xception"])
def test_the_papers_networks_export(crops, tmp_path, recipe):
    small = ["--methods", "swap", "--no-pretrained", "--max-steps", 0, "--out", tmp_path / "run"]
    train_here("--cfg", recipe, "--data", crops, *small)
    last = tmp_path / "run/checkpoints/last.pt"
    metadata, _ = exported(export, last, tmp_path, load_model(last))
    assert metadata["preprocessing"]["shape"][1] == (299 if "xception" in recipe else 380)
