"""Fitting, augmenting and batching images."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from benchmarks.htr_plain import plain_warp
from common.formats.images import as_stored
from htr.augmentation import draw_corner_moves, warp
from htr.dataset import order_by_width
from htr.formats.scans import read_as_marked, read_document
from htr.pages.canvas import Canvas, stretch_contrast

from . import cases


@given(st.integers(1, 200), st.integers(1, 900), st.sampled_from([None, 16]))
def test_an_image_is_scaled_to_the_height_then_squeezed_or_padded(height, width, multiple):
    fitted = Canvas(32, 200, multiple).fit(np.zeros((height, width), np.uint8))
    ink = min(200, max(1, round(width * 32 / height)))
    assert fitted.shape[::2] == (32, 1)
    assert (fitted[:, :ink] == 0).all() and (fitted[:, ink:] == 255).all()
    assert fitted.shape[1] == 200 or (fitted.shape[1] % 16 == 0 and fitted.shape[1] < ink + 16)
    assert multiple or fitted.shape[1] == 200


def test_thin_strokes_survive_squeezing():
    stripes = np.tile(np.array([0, 255, 255, 255, 255], np.uint8), (16, 200))
    assert np.abs(Canvas(32, 200).fit(stripes).astype(int) - 204).max() <= 1


@pytest.mark.parametrize("kind", ["1", "P", "LA", "RGBA", "RGB", "CMYK", "I;16"])
def test_every_kind_of_scan_reads_like_a_grey_one(kind, tmp_path):
    grey = np.where(np.random.default_rng(0).random((40, 90)) < 0.2, 0, 255).astype(np.uint8)
    if kind == "I;16":
        grey = grey // 2 + 40
        image = Image.fromarray(grey.astype(np.uint16) * 257)
    elif kind.endswith("A"):  # black all over, and transparent where the paper is
        image = Image.new(kind, (90, 40))
        image.putalpha(Image.fromarray(255 - grey))
    else:
        image = Image.fromarray(grey).convert(kind)
    image.save(path := tmp_path / "scan.tif")
    canvas = Canvas(32, 100)
    assert np.array_equal(canvas.fit(canvas.read(path)), canvas.fit(grey))


def test_stretching_makes_pale_writing_black_on_white_and_spares_other_images():
    pale = np.full((20, 50), 200, np.uint8)
    pale[5:8] = 140
    assert np.array_equal(stretch_contrast(pale), np.where(pale == 200, 255, 0))
    assert np.array_equal(stretch_contrast(255 - pale), 255 - pale)
    assert (stretch_contrast(np.full((20, 50), 200, np.uint8)) == 255).all()


@pytest.mark.parametrize("seed", range(4))
def test_the_warp_is_that_of_scikit_image(seed):
    rows, columns = np.mgrid[:150, :200]
    page = (127 + 120 * np.sin(rows / 9) * np.cos(columns / 11)).astype(np.uint8)
    moves = draw_corner_moves(np.random.default_rng(seed), 150, 200, 25)
    ours = warp(page[..., None], moves)[..., 0] / 255
    assert np.abs(ours - plain_warp(page, moves)).mean() < 0.01
    assert np.abs(ours - page / 255).mean() > 0.05


@given(st.integers(0, 1000))
def test_corners_move_along_one_axis_and_the_whole_page_stays_in_sight(seed):
    moves = draw_corner_moves(np.random.default_rng(seed), 100, 120, 15)
    assert sorted(moves.any(0)) == [False, True] and np.abs(moves).max() <= 15
    page = np.full((100, 120, 3), 255, np.uint8)
    for shade, (row, column) in enumerate([(0, 0), (0, 112), (92, 0), (92, 112)]):
        page[row : row + 8, column : column + 8] = (shade, 100, 200)
    seen = set(map(tuple, warp(page, moves).reshape(-1, 3).tolist()))
    assert {(shade, 100, 200) for shade in range(4)} <= seen


def test_batches_have_one_width_and_no_line_is_always_left_out():
    widths = np.repeat([32, 64, 96, 500], [40, 30, 32, 1])
    orders = [order_by_width(widths, 4, np.random.default_rng(seed)) for seed in range(5)]
    for order in orders:
        assert len(set(order)) == len(order) == 100
        assert (np.ptp(widths[order].reshape(-1, 4), axis=1) > 0).sum() <= 3
        assert (np.diff(widths[order]) < 0).any()
    assert set(np.concatenate(orders)) == set(range(103))


@pytest.mark.parametrize("tag", range(1, 9))
@pytest.mark.parametrize("is_marked_as_stored", [False, True])
def test_lines_are_cut_from_a_photo_as_they_were_marked(tag, is_marked_as_stored, tmp_path):
    cases.scan(tmp_path / "plain.png", *cases.TWO_LINES)
    cases.page(xml := tmp_path / "p.xml", cases.region("r", cases.FIRST, cases.SECOND))
    marked, exif = Image.open(tmp_path / "plain.png"), Image.Exif()
    exif[ExifTags.Base.Orientation] = tag
    stored = marked if is_marked_as_stored or tag == 1 else as_stored(marked, tag)
    stored.save(photo := tmp_path / "p.png", exif=exif)
    assert np.array_equal(read_as_marked(read_document(xml), photo, "L"), marked)
