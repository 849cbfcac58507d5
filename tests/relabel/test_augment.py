import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import transforms

from benchmarks.relabel_plain import training_crop
from common.formats.images import StoredImage, write_image
from relabel.augmentation import Augmentation, centre_crop, draw_light, random_box
from relabel.cutmix import cutmix


@pytest.mark.parametrize("size", [(500, 375), (30, 900)])
def test_boxes_are_distributed_as_torchvisions(size):
    rng, image = np.random.default_rng(0), Image.new("L", size)
    ours = np.array([random_box(*size, 0.08, rng) for _ in range(1000)])
    draw = transforms.RandomResizedCrop.get_params
    top, left, down, across = np.array(
        [draw(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(1000)]
    ).T
    for mine, theirs in zip(ours.T, (left, top, left + across, top + down), strict=True):
        assert ks_2samp(mine, theirs, method="asymp").pvalue > 0.01


@given(st.integers(10, 200), st.integers(10, 200))
def test_the_centre_crop_equals_torchvisions(width, height):
    image = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(height, width, 3), dtype="u1")
    )
    expected = transforms.CenterCrop(30)(transforms.Resize(35)(image))
    np.testing.assert_array_equal(centre_crop(image, 30, 0.875), expected)


def test_the_centre_of_a_sliver_is_found_without_resizing_all_of_it():
    pixels = np.zeros((1, 1_000_001, 3), np.uint8)
    pixels[0, 500_000] = 200
    assert (centre_crop(Image.fromarray(pixels), 224, 0.875) == 200).all()


def test_lighting_lies_along_imagenets_first_colour_axis():
    rng = np.random.default_rng(0)
    lights = np.array([draw_light(Augmentation().lighting, rng) for _ in range(1000)])
    variances, axes = np.linalg.eigh(np.cov(lights.T))
    np.testing.assert_allclose(np.sqrt(variances), [0.00045, 0.00188, 0.02175], rtol=0.1)
    np.testing.assert_allclose(abs(axes[:, 2]), [0.5675, 0.5808, 0.5836], atol=0.01)


@given(st.integers(0, 1000), st.integers(1, 5))
def test_cutmix_mixes_targets_by_the_true_area(seed, batch):
    np.random.seed(seed)
    images = torch.eye(batch)[:, :, None, None].expand(-1, -1, 9, 14)
    mixed, targets = cutmix(images, torch.eye(batch))
    torch.testing.assert_close(targets, mixed.mean((2, 3)))


def test_cutmix_pastes_what_a_clipped_box_covers_on_average():
    np.random.seed(0)
    images = torch.eye(50)[:, :, None, None].expand(-1, -1, 16, 16)
    pasted = [1 - cutmix(images, torch.eye(50))[1].diag().min() for _ in range(600)]
    # A side s keeps s − s²/4 after clipping, and s² is uniform: the mean area is 0.3208.
    assert np.mean(pasted) == pytest.approx(1 / 2 - 1 / 5 + 1 / 48, abs=0.02)


@pytest.mark.parametrize("name", ["large.jpg", "small.png"])
def test_a_training_crop_is_torchvisions(tmp_path, name):
    coarse = Image.fromarray(np.random.default_rng(0).integers(256, size=(4, 5, 3), dtype="u1"))
    size = (803, 601) if name == "large.jpg" else (50, 40)
    write_image(tmp_path / name, np.array(coarse.resize(size, Image.Resampling.BICUBIC)))
    for seed in range(20):
        crop = Augmentation(32)(StoredImage(tmp_path / name), np.random.default_rng(seed))
        expected, light, box = training_crop(tmp_path / name, np.random.default_rng(seed), 32)
        np.testing.assert_allclose(crop.box, box, rtol=1e-6)
        # Pillow rounds down after each of three colour changes.
        assert np.abs(crop.pixels - expected.movedim(0, 2).float().numpy()).mean() < 3
        np.testing.assert_array_equal(crop.light, light)
