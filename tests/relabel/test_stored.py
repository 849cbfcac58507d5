"""Maps with keys and records, as commit 383a8c7 wrote them. Never write them again."""

import shutil

import torch

from relabel.formats.label_maps import open_label_maps
from tests.test_formats import STORED

from .test_prepare import make


def test_stored_keys_spare_the_images_that_have_a_map(tmp_path, caplog):
    data = shutil.copytree(STORED / "relabel/data", tmp_path / "data")
    out = shutil.copytree(STORED / "relabel/keyed_maps", tmp_path / "maps")
    before = open_label_maps(out).lookup("disc/1.png")
    (data / "disc/1.png").rename(data / "disc/renamed.png")
    make(data, out, teacher=str(STORED / "relabel/last.pt"))
    assert "0 new or changed, 4 unchanged" in caplog.text
    assert torch.equal(open_label_maps(out).lookup("disc/renamed.png"), before)
