from relabel import export
from relabel.weights import load_model, load_trained
from tests.exports import exported

from .conftest import COLORS


def test_an_export_holds_the_network_its_input_and_its_classes(trained, tmp_path):
    metadata, _ = exported(export, trained, tmp_path, load_model(trained))
    assert metadata["classes"] == load_trained(tmp_path / "net.safetensors").classes.names
    assert metadata["classes"] == list(COLORS)
    assert metadata["preprocessing"]["shape"] == [3, 16, 16]
    assert metadata["preprocessing"]["crop_fraction"] == 0.875
