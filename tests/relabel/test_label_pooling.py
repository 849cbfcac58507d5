import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.relabel_plain import pool_densely
from common.data import Draw
from relabel.augmentation import augmentation_of
from relabel.dataset import TrainingCrops, open_images
from relabel.formats.label_maps import open_label_maps
from relabel.label_pooling import pool_labels
from relabel.options import Config
from relabel.prepare import Options, prepare
from relabel.train import make_targets
from tests.reference import assert_matches, numbers

from .conftest import COLORS


def test_targets_match_the_authors():
    reference = {name: torch.from_numpy(value) for name, value in numbers("relabel").items()}
    assert_matches(pool_labels(reference["maps"], reference["boxes"], 1000), reference["targets"])


# Whole and half cells, where the rounding rules bite; anywhere inside; and far outside.
fractions = st.integers(0, 16).map(lambda n: n / 16) | st.floats(0, 1) | st.floats(-4, 4)


@settings(max_examples=300)
@given(
    st.lists(st.tuples(*[fractions] * 4), min_size=1, max_size=3),
    st.tuples(st.integers(1, 5), st.integers(1, 18), st.integers(1, 18)),
)
def test_sparse_pooling_equals_roi_align_for_any_box(boxes, shape):
    (k, height, width), boxes = shape, torch.tensor(boxes)
    logits, classes = (3 * torch.randn(len(boxes), 12, height, width)).topk(k, 1)
    maps = torch.stack([logits, classes.float()], 1)
    assert_matches(pool_labels(maps, boxes, 12), pool_densely(maps, boxes, 12))


@pytest.mark.parametrize("source", ["published", "packed", "teacher"])
def test_a_crop_at_the_top_right_gets_the_labels_of_the_top_right(
    quarters, trained, tmp_path, source
):
    made = {
        "packed": {"label_maps": quarters / "maps"},
        "teacher": {"teacher": str(trained), "size": 96},
    }
    if source in made:
        prepare(Options(data=quarters / "train", out=tmp_path, device="cpu", **made[source]))
    files = open_images(quarters / "train")
    maps = open_label_maps(tmp_path if source in made else quarters / "maps")
    maps.match(files)
    cfg = Config(image_size=8, min_area=0.02, color_jitter=0, lighting=0)
    crops = TrainingCrops(files, np.arange(32), augmentation_of(cfg, has_maps=True), maps)
    rng = np.random.default_rng(0)
    loaded = [crops.load(Draw(number % 32, 0, rng)) for number in range(3000)]
    batch = crops.collate([each for each in loaded if each[1].box[0] >= 0.5 >= each[1].box[3]])
    assert len(batch.labels) > 20

    shown = torch.cdist(
        batch.pixels[:, 4, 4].float(), torch.tensor([*COLORS.values()]).float()
    ).argmin(1)
    assert torch.equal(make_targets(cfg, batch, 4).argmax(1), shown)
    # The authors' reading takes the bottom left instead.
    mirrored = pool_densely(batch.maps, batch.boxes[:, [1, 0, 3, 2]], 4)
    assert_matches(make_targets(Config(transpose_maps=True), batch, 4), mirrored)
    assert (mirrored.argmax(1) == shown).float().mean() < 0.6
