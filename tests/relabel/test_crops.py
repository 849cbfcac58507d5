"""Maps from crops, the choice of method, and the report's locality."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from common.errors import UserError
from relabel.augmentation import Preprocessing
from relabel.dataset import Batch
from relabel.formats.classes import ModelClasses
from relabel.formats.packing import stored_settings
from relabel.label_pooling import pool_labels
from relabel.labelling.crop_teacher import CropTeacher, cell_shares, crop_boxes
from relabel.labelling.map_report import localities
from relabel.options import Config
from relabel.teacher import ends_in_average_pooling
from relabel.train import make_targets
from relabel.weights import Trained, build_network

from .conftest import train_here
from .test_prepare import all_maps, make


@given(st.lists(st.integers(1, 7), min_size=1, max_size=3))
def test_each_cell_is_a_blend_of_the_crops_that_cover_it(grids):
    boxes, cells = crop_boxes(grids), 2 * max(grids) + 2
    shares = cell_shares(boxes, cells)
    torch.testing.assert_close(shares.sum(2), torch.ones(cells, cells))
    row, column, crop = shares.nonzero().T
    centres = (torch.stack([column, row], 1) + 0.5) / cells
    assert ((boxes[crop, :2] < centres) & (centres < boxes[crop, 2:])).all()
    assert len(boxes) == sum(n * n for n in grids)


def test_a_classifier_that_knows_no_places_is_localized():
    """It names the mean colour. Red lies at the top right, and blue at the bottom left."""
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    inputs = Preprocessing(16, 1.0, (0, 0, 0), (0.1, 0.1, 0.1))
    classifier = Trained(model, ModelClasses(None, 3), inputs, Config())
    teacher = CropTeacher(classifier, torch.device("cpu"))
    pixels = torch.zeros(2, 40, 40, 3, dtype=torch.uint8)
    pixels[..., 1] = 255
    pixels[0, :17, 23:], pixels[0, 23:, :17] = 255 * torch.eye(3)[[0, 2]]
    maps = teacher(pixels)
    boxes = torch.tensor([[0.6, 0, 1, 0.4], [0, 0.6, 0.4, 1], [0, 0, 0.4, 0.4]])
    assert pool_labels(maps[[0, 0, 0]], boxes, 3).argmax(1).tolist() == [0, 2, 1]
    assert localities(maps)[0] > 0.2 and localities(maps)[1] == 0


@pytest.mark.parametrize(
    ("name", "pools"),
    [
        *((name, True) for name in ("tiny", "mobilenet_v3_small", "timm/test_convnext")),
        *((name, False) for name in ("timm/test_vit", "squeezenet1_1", "timm/test_vit3")),
    ],
)
def test_average_pooling_is_told_from_other_heads(name, pools):
    model = build_network(name, 7, 64).train()
    for _ in range(3):
        model(torch.randn(4, 3, 64, 64))
    assert ends_in_average_pooling(model.eval(), 64) == pools


@pytest.fixture(scope="module")
def transformer(quarters, tmp_path_factory):
    out = tmp_path_factory.mktemp("transformer")
    flags = ["--model", "timm/test_vit", "--image-size", 32, "--targets", "single", "--steps", 1]
    train_here("--data", quarters / "train", *flags, "--out", out)
    return str(out / "checkpoints/last.pt")


@pytest.mark.guard
def test_a_transformer_gets_crops_and_a_folder_keeps_its_method(
    quarters, transformer, trained, tmp_path, caplog
):
    data = quarters / "train"
    assert stored_settings(make(data, tmp_path / "new", teacher=transformer))["crops"] == [4]
    assert caplog.text.index("16 pass(es)") < caplog.text.index("32 new or changed")
    for name, teacher, choice, crops in [
        ("features", transformer, {"method": "features"}, None),
        ("crops", str(trained), {"crops": (2, 1)}, [1, 2]),
    ]:
        before = all_maps(make(data, tmp_path / name, teacher=teacher, **choice), data)
        assert torch.equal(all_maps(make(data, tmp_path / name, teacher=teacher), data), before)
        assert stored_settings(tmp_path / name).get("crops") == crops
    with pytest.raises(UserError, match="other settings"):
        make(data, tmp_path / "features", teacher=transformer, method="crops")
    with pytest.raises(UserError, match="cannot take crops of 41 pixels"):
        make(data, tmp_path / "odd", teacher=transformer, size=41)


def test_the_report_warns_of_maps_that_are_the_same_everywhere(quarters, tmp_path, caplog):
    def report(maps):
        out = make(quarters / "train", tmp_path / f"{maps.name}_packed", label_maps=maps)
        return json.loads((out / "report.json").read_text())

    shares = []
    for path in quarters.glob("maps/*/*.pt"):
        maps = torch.load(path)
        shares.append(1 - np.bincount(maps[1, 0].long().flatten()).max() / maps[1, 0].numel())
        (flat := tmp_path / "flat" / path.parent.name).mkdir(parents=True, exist_ok=True)
        torch.save(maps[..., :1, :1].repeat(1, 1, 4, 4), flat / path.name)
    assert report(quarters / "maps")["locality"] == pytest.approx(np.mean(shares))
    assert "the same nearly everywhere" not in caplog.text
    assert (report(tmp_path / "flat")["flat_maps"], caplog.records[-1].levelname) == (1, "WARNING")
    assert "--method crops" in caplog.text


def test_the_papers_four_targets():
    """Class 0 fills the left three quarters, and the crop lies in the last."""
    maps = torch.zeros(1, 2, 1, 8, 8)
    maps[:, 0], maps[:, 1, :, :, 6:] = 2.0, 1
    batch = Batch(None, None, None, torch.tensor([2]), torch.tensor([[0.85, 0.2, 1.0, 0.8]]), maps)

    def target(localized, multi_label):
        return make_targets(Config(localized=localized, multi_label=multi_label), batch, 3)[0]

    torch.testing.assert_close(target(True, True), torch.tensor([0.0, 2, 0]).softmax(0))
    torch.testing.assert_close(target(False, True), torch.tensor([1.5, 0.5, 0]).softmax(0))
    assert (target(True, False).tolist(), target(False, False).tolist()) == ([0, 1, 0], [1, 0, 0])
