import io
import struct
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms import functional as torchvision

from common.colors import Normalize
from common.errors import UnreadableSample
from common.formats import images
from common.formats.images import StoredImage, read_image, read_square

GREY = np.add.outer(np.arange(0, 96, 4), np.arange(0, 160, 4)).astype(np.uint8)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        *((mode, "PNG") for mode in ("L", "P", "LA", "RGB", "RGBA")),
        *(("CMYK", "JPEG"), ("L", "JPEG"), ("L", "PPM"), ("RGB", "WEBP"), ("RGB", "BMP")),
    ],
)
def test_every_kind_reads_alike_whatever_its_name(tmp_path, mode, kind):
    Image.fromarray(GREY).convert(mode).save(tmp_path / "a.JPEG", kind, quality=100)
    for wanted, expected in [("L", GREY), ("RGB", np.dstack([GREY] * 3))]:
        pixels = read_image(tmp_path / "a.JPEG", wanted)
        assert pixels.dtype == np.uint8
        np.testing.assert_allclose(
            pixels.astype(int), expected, atol=3 * (kind in ("JPEG", "WEBP"))
        )


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_16_bits_are_scaled_and_not_clipped(tmp_path, kind):
    Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / "a", kind)
    np.testing.assert_array_equal(read_image(tmp_path / "a", "L"), GREY)


def test_what_is_transparent_is_white(tmp_path):
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).save(tmp_path / "a.png")
    assert (read_image(tmp_path / "a.png") == 255).all()


def test_a_phones_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(read_image((tmp_path / "a.png").read_bytes(), "L"), GREY)


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize("share", [0, 0.1, 0.9])
def test_a_truncated_image_is_named(tmp_path, suffix, share):
    path = tmp_path / f"cut{suffix}"
    images.write_image(path, np.random.default_rng(0).integers(256, size=(64, 64), dtype=np.uint8))
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UnreadableSample, match=path.name):
        read_image(path)


def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path):
    (tmp_path / "huge.pgm").write_bytes(b"P5 13000 13000 255 ")
    with pytest.raises(UnreadableSample, match="more than 150,000,000 pixels"):
        read_image(tmp_path / "huge.pgm")


def test_normalising_equals_torchvisions():
    pixels, mean, std = (
        torch.randint(256, (2, 5, 7, 3), dtype=torch.uint8),
        [0.1, 0.5, 0.7],
        [1, 2, 0.3],
    )
    result = Normalize(mean, std)(pixels)
    expected = torchvision.normalize(pixels.permute(0, 3, 1, 2) / 255, mean, std)
    torch.testing.assert_close(result, expected)
    assert result.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
def test_the_header_gives_the_upright_size(tmp_path, kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(GREY).save(tmp_path / "a.jpg", kind, exif=exif)
    stored = StoredImage(tmp_path / "a.jpg")
    assert stored.size == stored.decode().size == ((24, 40) if orientation > 4 else (40, 24))


@pytest.mark.parametrize(
    ("scale", "size"), [(0.6, (400, 240)), (0.5, (200, 120)), (0.2, (100, 60))]
)
def test_a_jpeg_is_decoded_smaller_but_never_too_small(tmp_path, scale, size):
    Image.fromarray(GREY).resize((400, 240)).save(tmp_path / "a.jpg")
    assert StoredImage(tmp_path / "a.jpg").decode(scale=scale).size == size
    in_full = Image.open(tmp_path / "a.jpg").resize((50, 50), Image.Resampling.BILINEAR)
    assert np.abs(read_square(tmp_path / "a.jpg", 50)[..., 0] - np.array(in_full, int)).max() <= 2


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("orientation", [1, 2, 6])
def test_a_small_jpeg_reads_as_through_pillow_and_a_cut_one_is_named(tmp_path, mode, orientation):
    exif, path = Image.Exif(), tmp_path / "a.png"
    exif[0x0112] = orientation
    colors = np.dstack([GREY, GREY[::-1], 255 - GREY])[:, :24]
    Image.fromarray(colors).convert(mode).save(path, "JPEG", exif=exif)
    assert np.abs(read_square(path, 24).astype(int) - read_image(path)).max() <= 2
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UnreadableSample, match=r"a\.png cannot be read"):
        read_square(path, 24)


def with_exif(body, jpeg):
    return jpeg[:2] + b"\xff\xe1" + struct.pack(">H", len(body) + 8) + b"Exif\0\0" + body + jpeg[2:]


@pytest.mark.parametrize(
    "body",
    [
        b"junkjunkjunk",
        b"II*\0\xff\xff\xff\x7f",
        b"II*\0\x08\0\0\0\x01\0\x12\x01\x02\0\x02\0\0\0x\0\0\0\0\0\0\0",  # its orientation is text
        b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x09\0\0\0\0\0\0\0",  # or is 9
    ],
)
def test_junk_exif_spoils_no_pixel(body):
    Image.fromarray(GREY).save(file := io.BytesIO(), "JPEG", dpi=(72, 72))
    content = with_exif(body, file.getvalue())
    assert StoredImage(content).size == GREY.shape[::-1]
    np.testing.assert_array_equal(read_image(content, "L"), Image.open(file))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_pillows(kind, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    Image.fromarray(GREY).convert("RGB").save(file := io.BytesIO(), kind, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(file))
    assert StoredImage(file.getvalue()).size == expected.size
    np.testing.assert_array_equal(read_image(file.getvalue()), expected)


def test_a_16_bit_scan_needs_no_float_for_each_pixel():
    Image.fromarray(np.full((4000, 500), 257 * 7, np.uint16)).save(file := io.BytesIO(), "TIFF")
    tracemalloc.start()
    pixels = read_image(file.getvalue(), "L")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (pixels == 7).all() and peak < 6 * pixels.size


@pytest.mark.parametrize("kind", ["plain", "progressive", "turned", "grey", "cmyk", "cut"])
def test_the_quick_way_to_an_array_gives_what_decoding_does(kind, tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype="u1"))
    (exif := Image.Exif())[0x0112] = 6 if kind == "turned" else 1
    image = image.convert({"grey": "L", "cmyk": "CMYK"}.get(kind, "RGB"))
    image.save(path := tmp_path / "a.jpg", exif=exif, progressive=kind == "progressive")
    if kind == "cut":
        path.write_bytes(path.read_bytes()[:-200])
        with pytest.raises(UnreadableSample, match="truncated"):
            StoredImage(path).rgb_pixels()
    else:
        difference = StoredImage(path).rgb_pixels().astype(int) - read_image(path)
        assert np.abs(difference).max() <= 1  # the two builds of libjpeg may round apart
