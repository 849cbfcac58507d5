import dataclasses

import pytest
import torch
import torch.nn.functional as F

from benchmarks.htr_plain import PlainNet
from common.averaging import averaged_copy, update_average
from common.config import config_from_recipe
from common.errors import UserError
from htr.ctc import ctc_losses
from htr.formats.published import rename
from htr.model import OrigamiNet
from htr.network.functional import instance_norm, layer_norm
from htr.network.layout import Layout
from htr.options import Config
from htr.weights import load_model
from tests.processes import ROOT
from tests.reference import assert_matches, numbers, published_keys
from tests.reference.fill import fill_input, fill_state

RECIPES = ROOT / "htr/configs"
LINES = Layout(1, 4, 3, {0: 9, 2: 12}, 1.0, {0: "pool", 1: "pool"})
PAGES = Layout(3, 5, 5, {0: 8, 1: 7, 4: 6}, 1.5, {0: "pool", 1: "narrow", 3: (20, 5), 4: (31, 3)})


@pytest.mark.parametrize(
    ("name", "shape", "every"),
    [
        ("iam_line", (2, 1, 32, 600), 5),
        pytest.param("iam_page", (1, 1, 750, 750), 20, marks=pytest.mark.slow),
    ],
)
def test_the_authors_checkpoint_gives_the_reference_scores(name, shape, every, tmp_path):
    reference, path = numbers("htr"), tmp_path / "authors.pth"
    state = {f"module.{k}": v for k, v in fill_state(published_keys(f"htr-{name}")).items()}
    not_averaged = {key: torch.zeros(1).expand(value.shape) for key, value in state.items()}
    torch.save({"model": not_averaged, "state_dict_ema": state, "optimizer": {}}, path)
    with torch.no_grad():
        logits = load_model(path, RECIPES / f"{name}s.py")((fill_input("images", shape) + 1) / 2)
    assert_matches(logits[:, ::every], reference[f"{name}/scores"], 1e-3)
    targets = (torch.arange(40) * 7 % 79 + 1).repeat(shape[0])
    assert_matches(ctc_losses(logits, targets, [40] * shape[0]).mean(), reference[f"{name}/ctc"])
    with pytest.raises(UserError, match="Name the recipe"):
        load_model(path)
    path.unlink()


def scores_and_gradients(model, images):
    logits = model(images)
    targets = torch.tensor([1, 2, 2]).repeat(len(images))
    ctc_losses(logits, targets, [3] * len(images)).mean().backward()
    return logits, {name: parameter.grad for name, parameter in model.named_parameters()}


def icdar_in_miniature():
    layout = config_from_recipe(Config, RECIPES / "icdar2017.py").layout
    resizes = layout.resizes | {10: (35, 6), 11: (72, 3)}
    return dataclasses.replace(layout, multiplier=1 / 32, stem_channels=3, resizes=resizes)


@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        (LINES, (3, 1, 17, 45)),
        (PAGES, (2, 3, 21, 30)),
        (PAGES, (2, 3, 190, 181)),  # large enough for the other kernels
        (icdar_in_miniature(), (1, 3, 56, 128)),
    ],
)
def test_scores_and_gradients_are_those_of_the_plain_layers(layout, shape):
    plain, ours, images = PlainNet(layout, 6), OrigamiNet(layout, 6), torch.rand(shape)
    plain.load_state_dict(fill_state(plain.state_dict()))
    ours.load_state_dict(rename(plain.state_dict()))
    expected, expected_gradients = scores_and_gradients(plain.double(), images.double())
    logits, gradients = scores_and_gradients(ours, images)
    assert logits.shape == (shape[0], layout.positions(shape[2:]), 6)
    assert_matches(logits, expected)
    want = rename(expected_gradients)
    joined = [torch.cat([each[name].flatten() for name in want]) for each in (gradients, want)]
    assert_matches(*joined, 1e-3)
    assert_matches(gradients["stem.depth.kernel"], want["stem.depth.kernel"], 1e-3)


def test_the_norm_does_not_drift_over_a_white_page():
    page = torch.full((1, 8, 750, 750), 0.7).contiguous(memory_format=torch.channels_last)
    page[..., 300:310, 100:600] = -2.0
    normed = instance_norm(page, torch.ones(8), torch.zeros(8))
    assert_matches(normed, F.instance_norm(page.double().contiguous()), 1e-5)


@pytest.mark.parametrize("level", ["blocks", "segments"])
def test_checkpointing_changes_no_gradient_and_keeps_less(level):
    def run(checkpointing):
        torch.manual_seed(0)
        model, kept = OrigamiNet(PAGES, 6, checkpointing), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: kept.append(tensor.numel()) or tensor, lambda tensor: tensor
        ):
            return scores_and_gradients(model, torch.rand(2, 3, 24, 32)), sum(kept)

    (expected, everything), (actual, kept) = run("none"), run(level)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert kept < everything / 4
    assert level == "blocks" or kept < run("blocks")[1]


def test_a_sample_scores_the_same_in_any_batch():
    model, images = OrigamiNet(LINES, 6), torch.rand(3, 1, 16, 40)
    assert_matches(model(images[1:2]), model(images)[1:2])


def test_mixed_precision_gives_float32_scores_near_the_exact_ones():
    model, images = OrigamiNet(LINES, 6), torch.rand(2, 1, 16, 40)
    with torch.autocast("cpu", torch.bfloat16):
        logits, gradients = scores_and_gradients(model, images)
    assert logits.dtype == torch.float32
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    assert F.cosine_similarity(logits.flatten(), model(images).flatten(), dim=0) > 0.98


@pytest.mark.slow
def test_the_network_compiles_into_one_graph():
    model, images = OrigamiNet(PAGES, 6, "blocks"), torch.rand(2, 3, 24, 32)
    assert_matches(torch.compile(model, fullgraph=True, backend="eager")(images), model(images))


def test_the_papers_page_recipes_have_their_maps():
    iam, icdar = (
        config_from_recipe(Config, RECIPES / f"{name}.py") for name in ("iam_pages", "icdar2017")
    )
    assert iam == Config(precision="fp32")
    assert iam.layout.map_sizes((750, 750))[-3:] == [(93, 23), (450, 15), (1100, 8)]
    assert icdar.layout.map_sizes((1400, 1000))[-3:] == [(350, 31), (3500, 31), (7200, 15)]


@pytest.mark.parametrize(("step", "decay"), [(0, 0.1), (20, 11 / 20), (10**7, 0.9999)])
def test_the_average_follows_the_papers_decay(step, decay):
    model = OrigamiNet(LINES, 6)
    average = averaged_copy(model)
    torch.nn.init.constant_(model.output.shift, 1.0)
    update_average(average, model, step, Config().average_decay)
    assert average.output.shift.tolist() == pytest.approx([1 - decay] * 6)


def test_a_layer_between_two_of_ours_sees_each_page_apart():
    class AttentionOverPixels(torch.nn.TransformerEncoderLayer):
        def forward(self, x):
            return super().forward(x.flatten(2).mT).mT.view_as(x)

    model, images = OrigamiNet(LINES, 6).eval(), torch.rand(3, 1, 16, 40)
    model.body.append(AttentionOverPixels(12, 2, 8, dropout=0, batch_first=True))
    assert_matches(model(images[1:2]), model(images)[1:2])


def test_a_gpus_layer_norm_is_torchs():
    page = torch.rand(2, 3, 40, 50, dtype=torch.float64)  # only float32 on a CPU takes torch's
    assert_matches(layer_norm(page), F.layer_norm(page, page.shape[1:]), 1e-12)
