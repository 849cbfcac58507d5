import pytest
import torch

from common.errors import UserError
from face import export
from face.weights import load_model, load_trained
from tests.exports import exported

from .conftest import train_here


def test_an_export_holds_the_network_its_input_and_its_threshold(trained, people, tmp_path):
    metadata, _ = exported(export, trained, tmp_path, load_model(trained))
    assert metadata["threshold"] == load_trained(trained).threshold > 0
    assert metadata["preprocessing"]["mean"] == [0.5] * 3
    assert metadata["preprocessing"]["landmarks"][0] == pytest.approx([38.2946, 51.6963])

    faces, again = torch.rand(2, 3, 112, 112), load_trained(tmp_path / "net.safetensors")
    assert torch.equal(again.model(faces), load_model(trained)(faces))
    assert again.threshold == metadata["threshold"]
    with pytest.raises(UserError, match=r"no training state.*--init"):
        train_here("--data", people, "--out", tmp_path, "--resume", tmp_path / "net.safetensors")
