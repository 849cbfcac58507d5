import pytest
import torch

from htr import export
from htr.weights import load_model, load_trained
from tests.exports import assert_same_outputs, exported
from tests.processes import checkpoint

from .conftest import draw_line, train_here


@pytest.mark.slow
def test_a_line_model_exports_its_averaged_weights_for_any_width(line_model, tmp_path):
    model = load_model(line_model)
    metadata, session = exported(export, line_model, tmp_path, model)
    assert metadata["alphabet"] == "<oxé" and metadata["preprocessing"]["pad_multiple"] == 32
    line = torch.from_numpy(draw_line("xoxé")[:24].copy())[None, None] / 255
    assert_same_outputs(session, model, line)
    again = load_trained(tmp_path / "net.safetensors")
    average = checkpoint(line_model.parents[1])["average"]
    torch.testing.assert_close(again.model.state_dict(), average, rtol=0, atol=0)
    assert again.alphabet.characters == "<oxé"


@pytest.mark.slow
def test_the_papers_page_network_exports(pages, tmp_path):
    train_here("--cfg", "iam_pages", "--data", pages, "--max-steps", 0, "--out", tmp_path)
    flags = {"checkpoint": tmp_path / "checkpoints/last.pt", "out": tmp_path / "pages.onnx"}
    export.export(export.Options(**flags))  # it checks itself, on three pages at once
    assert flags["out"].stat().st_size > 4 * sum(
        map(torch.numel, load_model(flags["checkpoint"]).parameters())
    )
