import numpy as np
import pytest
import torch
import torchvision.transforms.functional as T
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import transforms

from common.data import Draw
from common.formats.images import StoredImage, write_image
from common.seeds import Stream, seeded_globals
from relabel.augmentation import (
    Preprocessing,
    augmentation_of,
    centre_crop,
    draw_light,
    random_box,
    recolor,
)
from relabel.cutmix import cutmix, mixup
from relabel.dataset import open_data
from relabel.options import Config
from relabel.train import make_targets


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
    assert (Preprocessing(224, 0.875, (), ()).crop(Image.fromarray(pixels)) == 200).all()


def test_lighting_lies_along_imagenets_first_colour_axis():
    rng = np.random.default_rng(0)
    lights = np.array([draw_light(Config.lighting, rng) for _ in range(1000)])
    variances, axes = np.linalg.eigh(np.cov(lights.T))
    np.testing.assert_allclose(np.sqrt(variances), [0.00045, 0.00188, 0.02175], rtol=0.1)
    np.testing.assert_allclose(abs(axes[:, 2]), [0.5675, 0.5808, 0.5836], atol=0.01)


@given(st.integers(0, 1000), st.integers(1, 5))
def test_cutmix_mixes_targets_by_the_true_area(seed, batch):
    np.random.seed(seed)
    images = torch.eye(batch)[:, :, None, None].expand(-1, -1, 9, 14)
    mixed, targets = cutmix(images, torch.eye(batch), 1.0)
    torch.testing.assert_close(targets, mixed.mean((2, 3)))


def test_cutmix_pastes_what_a_clipped_box_covers_on_average():
    np.random.seed(0)
    images = torch.eye(50)[:, :, None, None].expand(-1, -1, 16, 16)
    pasted = [1 - cutmix(images, torch.eye(50), 1.0)[1].diag().min() for _ in range(600)]
    # A side s keeps s − s²/4 after clipping, and s² is uniform: the mean area is 0.3208.
    assert np.mean(pasted) == pytest.approx(1 / 2 - 1 / 5 + 1 / 48, abs=0.02)


def training_crop(path, rng, size):
    """With Pillow and torchvision. It draws from `rng` as ours does."""
    image = Image.open(path).convert("RGB")
    box = random_box(*image.size, 0.08, rng)
    crop = image.crop(box).resize((size, size), Image.Resampling.BILINEAR)
    crop = T.hflip(crop) if rng.random() < 0.5 else crop
    for which in rng.permutation(3):
        adjust = (T.adjust_brightness, T.adjust_contrast, T.adjust_saturation)[which]
        crop = adjust(crop, 1 + rng.uniform(-0.4, 0.4))
    return T.pil_to_tensor(crop), draw_light(0.1, rng), np.array(box) / (image.size * 2)


@pytest.mark.parametrize("name", ["large.jpg", "small.png"])
def test_a_training_crop_is_torchvisions(tmp_path, name):
    coarse = Image.fromarray(np.random.default_rng(0).integers(256, size=(4, 5, 3), dtype="u1"))
    size = (803, 601) if name == "large.jpg" else (50, 40)
    write_image(tmp_path / name, np.array(coarse.resize(size, Image.Resampling.BICUBIC)))
    augment = augmentation_of(Config(image_size=32), has_maps=True)
    for seed in range(20):
        crop = augment(StoredImage(tmp_path / name), np.random.default_rng(seed))
        expected, light, box = training_crop(tmp_path / name, np.random.default_rng(seed), 32)
        np.testing.assert_allclose(crop.box, box, rtol=1e-6)
        # Pillow rounds down after each of three colour changes.
        pixels, jitter = (torch.from_numpy(each)[None] for each in (crop.pixels, crop.jitter))
        unlit = recolor(pixels, jitter, torch.zeros(1, 3))[0]
        assert (unlit - expected.movedim(0, 2)).abs().mean() < 3
        np.testing.assert_array_equal(crop.light, light)


def test_mixup_mixes_images_and_targets_by_one_share():
    images, targets = mixup(torch.eye(8)[:, :, None, None], torch.eye(8), 5.0)
    torch.testing.assert_close(images[:, :, 0, 0], targets)
    assert not torch.equal(targets, torch.eye(8))


def striped_crops(folder, targets):
    """Crops of an image with upright stripes on its left, and level ones on its right."""
    stripes = np.tile(np.arange(256) // 8 % 2 * 60 + 30, (256, 1)).astype(np.uint8)
    cells = (torch.arange(32) >= 16).float().expand(1, 32, 32)
    for name in ("a upright", "b level"):
        write_image(
            folder / f"data/{name}/0.png", np.hstack([stripes[:, :128], stripes.T[:, 128:]])
        )
        (folder / "maps" / name).mkdir(parents=True)
        torch.save(torch.stack([torch.full_like(cells, 8), cells]), folder / f"maps/{name}/0.pt")
    data = {"data": folder / "data", "label_maps": folder / "maps", "targets": targets}
    crops, _ = open_data(
        Config(**data, image_size=64, rand_augment=9, rand_augment_ops=4, erase=0.5), None
    )
    with seeded_globals(0, Stream.TRANSFORMS):
        return crops.collate([crops.load(Draw(0, 0, np.random.default_rng(n))) for n in range(300)])


def stripes_seen(pixels):
    """(B, 2): the pixels that lie on an upright edge, and on a level one. Noise is neither."""
    grey = pixels.float().sum(3)
    across, down = (grey.diff(dim=axis)[:, :63, :63].abs() > 0 for axis in (2, 1))
    return torch.stack([across & ~down, down & ~across], 1).sum((2, 3))


def test_with_every_augmentation_a_target_follows_its_object(tmp_path):
    batch = striped_crops(tmp_path, "relabel")
    seen, targets = stripes_seen(batch.pixels), make_targets(Config(), batch, 2)
    clear = (seen.sum(1) > 200) & (seen.max(1).values > 4 * seen.min(1).values)
    assert clear.sum() > 40
    assert torch.equal(targets.argmax(1)[clear], seen.argmax(1)[clear])
    assert len(targets.argmax(1)[clear].unique()) == 2


@pytest.mark.parametrize("targets", ["relabel", "single"])
def test_rand_augment_moves_pixels_only_under_single_labels(tmp_path, monkeypatch, targets):
    moves = []
    for name in ("rotate", "transform"):
        monkeypatch.setattr(Image.Image, name, lambda image, *_, **__: moves.append(1) or image)
    striped_crops(tmp_path, targets)
    assert bool(moves) == (targets == "single")
