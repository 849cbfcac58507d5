import re

import pytest
import torch
import torch.nn.functional as F

from common.errors import UserError
from face.backbones import build_backbone
from face.heads import CurricularFace, Head
from face.model import PReLU
from face.weights import init_backbone, init_head, load_model, load_trained
from tests.reference import assert_matches, numbers, published_keys
from tests.reference.fill import fill_input, fill_state

REFERENCE = numbers("face")
NAMES = [name.removeprefix("gain/") for name in REFERENCE if name.startswith("gain/")]
UNITS = {
    "ir": {50: (3, 4, 14, 3), 101: (3, 13, 30, 3), 152: (3, 8, 36, 3)},
    "resnet": {50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)},
}


def authors_keys(name):
    """The published keys. A deeper net repeats the second unit of each of the 50-layer stages."""
    if name == "mobilefacenet":
        return published_keys("face-mobilefacenet")
    family, depth = name.rsplit("_", 1)
    shallow, units = published_keys(f"face-{family}_50"), UNITS[family.removesuffix("_se")]

    def prefix(counts, stage, unit):
        is_resnet = family == "resnet"
        return f"layer{stage + 1}.{unit}." if is_resnet else f"body.{sum(counts[:stage]) + unit}."

    state = {key: value for key, value in shallow.items() if not re.match("body|layer", key)}
    for stage, count in enumerate(units[int(depth)]):
        for unit in range(count):
            old, new = (
                prefix(units[50], stage, min(unit, 1)),
                prefix(units[int(depth)], stage, unit),
            )
            state |= {new + k.removeprefix(old): v for k, v in shallow.items() if k.startswith(old)}
    return state


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * n.endswith(("101", "152"))) for n in NAMES]
)
def test_the_authors_file_is_recognised_and_gives_their_embeddings(name, tmp_path):
    path = tmp_path / "backbone.pth"
    torch.save(fill_state(authors_keys(name), gain=float(REFERENCE[f"gain/{name}"])), path)
    trained = load_trained(path)
    path.unlink()
    images = fill_input("images", (2, 3, 112, 112))
    images[1] = images[1].abs()
    with torch.no_grad():
        assert_matches(F.normalize(trained.model(images)), REFERENCE[f"backbone/{name}"])
    assert trained.cfg.backbone == name


def test_an_old_data_parallel_file_serves_as_starting_weights(tmp_path, caplog):
    state = fill_state(authors_keys("mobilefacenet"))
    old = {f"module.{key}": value for key, value in state.items() if "num_batches" not in key}
    torch.save(old, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    model = build_backbone("mobilefacenet", embedding_size=128)
    init_backbone(model, tmp_path / "old.pth", None)
    assert torch.equal(model.stem.conv.weight, state["conv1.conv.weight"])
    assert "Of another shape: output.linear.weight" in caplog.text
    assert not load_model(str(tmp_path / "old.pth")).training


def test_the_authors_head_file_gives_centres_and_t(tmp_path):
    kernel, path = torch.randn(8, 5), tmp_path / "head.pth"
    weights = {"module.kernel": kernel, "module.t": torch.tensor([0.4])}
    torch.save({"EPOCH": 3, "HEAD": weights, "OPTIMIZER": {"state": {}}}, path)
    init_head(head := Head(5, 8, CurricularFace()), path)
    assert torch.equal(head.centres, kernel.T)
    assert head.margin.t == 0.4
    with pytest.raises(UserError, match=r"for 5 people.* for 6"):
        init_head(Head(6, 8, CurricularFace()), path)
    with pytest.raises(UserError, match="--init-head"):
        load_model(path)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"format_version": 1, "task": "htr"}, "task htr, not of face"),
        ({"weight": torch.zeros(1)}, "none of the face backbones"),
        ([1, 2], "no network weights"),
    ],
)
def test_a_file_of_something_else_is_named(tmp_path, stored, message):
    torch.save(stored, tmp_path / "other.pt")
    with pytest.raises(UserError, match=rf"other\.pt.*{message}"):
        load_model(tmp_path / "other.pt")


@pytest.mark.parametrize("name", ["ir_se_50", "resnet_50", "mobilefacenet"])
def test_each_family_trains(name):
    model = build_backbone(name, embedding_size=16)
    (model(torch.randn(3, 3, 112, 112)) * torch.randn(3, 16)).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_our_prelu_has_torchs_gradients(layout):
    layer, weights = PReLU(5), torch.randn(3, 5, 150, 170)
    torch.nn.init.normal_(layer.weight)
    x = (
        torch.randn_like(weights)
        .round(decimals=1)
        .contiguous(memory_format=layout)
        .requires_grad_()
    )
    ours, expected = (
        torch.autograd.grad(y, [x, layer.weight], weights)
        for y in (layer(x), x.prelu(layer.weight))
    )
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)
