"""The residual reader, its optimizer, and fine-tuning."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.config import load_config
from common.errors import UserError
from common.weights import settle
from htr import evaluate
from htr.network.layout import ResidualLayout
from htr.network.muon import Muon, muon_groups, orthogonalise
from htr.options import Config
from htr.predict import load_predictor
from htr.residual import ResidualNet
from htr.text.reader import without_spare_spaces
from htr.weights import choose_open_options
from tests.processes import checkpoint

from .conftest import assert_resumes_on_three_ranks_and_exports, train_here, write_lines
from .test_reading import results

TINY = ["--cfg", "quick", "--stages", 8, 16, "--context-channels", 32, "--context-layers", 1]


@given(st.integers(8, 50), st.integers(1, 70), st.integers(1, 4))
def test_the_layout_knows_the_network_s_positions(height, width, stages):
    layout = ResidualLayout(1, height, (4,) * stages, 4, 1)
    logits = ResidualNet(layout, 5).eval()(torch.rand(1, 1, height, width))
    assert logits.shape == (1, layout.positions((height, width)), 5)


@pytest.mark.parametrize("shape", [(8, 30), (30, 8)])
def test_orthogonalising_keeps_the_singular_vectors_and_levels_their_values(shape):
    left, _, right = torch.linalg.svd(matrix := torch.randn(shape), full_matrices=False)
    values = left.T @ orthogonalise(matrix) @ right.T
    torch.testing.assert_close(values, values.diag().diag(), atol=1e-4, rtol=0)
    assert 0.6 < values.diag().min() < values.diag().max() < 1.25


def test_muon_steps_as_torch_s_does():
    ours = torch.nn.Parameter(torch.randn(8, 6, 3, 3))
    start, theirs = ours.detach().clone(), torch.nn.Parameter(ours.detach().flatten(1).clone())
    mine = Muon(muon_groups([{"params": [ours], "lr": 0.1}]), 0.05, 0.9, torch.float32)
    oracle = torch.optim.Muon([theirs], 0.1, 0.05, 0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        ours.grad = torch.randn_like(ours)
        theirs.grad = ours.grad.flatten(1).clone()
        mine.step()
        oracle.step()
    error = (ours.flatten(1) - theirs).norm() / (ours - start).norm()
    assert error < 0.03  # torch's works in bf16


@given(st.text(" \nab", max_size=12))
def test_a_reading_has_no_spare_spaces(text):
    kept = "".join(text[place] for place in without_spare_spaces(text))
    assert kept == "\n".join(" ".join(line.split()) for line in text.split("\n") if line.strip())


def test_it_learns_and_fine_tuning_takes_its_network(lines, tmp_path):
    data = ["--data", lines, "--out"]
    train_here(*TINY, "--steps", 120, "--lr", 0.024, "--warmup-steps", 5, *data, tmp_path / "first")
    last = tmp_path / "first/checkpoints/last.pt"
    assert results(evaluate, last, tmp_path, "--data", lines)["cer"] < 0.1

    train_here("--cfg", "finetune", "--init", last, "--max-steps", 0, *data, tmp_path / "second")
    first, second = checkpoint(tmp_path / "first"), checkpoint(tmp_path / "second")
    assert second["config"]["stages"] == first["config"]["stages"]
    torch.testing.assert_close(second["model"], first["average"], rtol=0, atol=0)

    flags = ["--cfg", "finetune", "--init", last, "--lr", 0.005, *data, tmp_path / "third"]
    rates = [
        settle(load_config(Config, args=list(map(str, each))), choose_open_options).lr
        for each in (flags, flags[:4] + flags[6:])
    ]
    assert rates == [0.005, second["config"]["lr"]] and rates[0] != rates[1]


def test_a_new_character_leaves_the_shipped_reader_s_readings_as_they_were(tmp_path):
    data = write_lines(tmp_path / "lines", ["le prix", "un $ de plus"])
    flags = ["--init", "french", "--data", data, "--max-steps", 0, "--out", tmp_path / "run"]
    train_here("--cfg", "finetune", *flags)
    before, after = map(load_predictor, ("french", tmp_path / "run/checkpoints/last.pt"))
    for image in data.glob("*.png"):
        assert after(image)["text"] == before(image)["text"] != ""


@pytest.mark.guard
def test_it_resumes_exactly_on_three_ranks_and_exports(lines, tmp_path):
    assert_resumes_on_three_ranks_and_exports(TINY, lines, tmp_path)


def test_an_arpa_file_is_no_text(line_model, lines, tmp_path):
    (arpa := tmp_path / "model.txt").write_text("\n\\data\\\nngram 1=1\n\n\\1-grams:\n-1.0\tx\n")
    with pytest.raises(UserError, match="ARPA"):
        results(evaluate, line_model, tmp_path, "--data", lines, "--language-model", arpa)
