"""The image reader and writer."""

import io
import warnings
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from .errors import UnreadableSample
from .files import atomic_write

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".avif"),
    *(".tif", ".tiff", ".gif", ".pgm", ".ppm", ".pbm"),
)
MAX_PIXELS = 150_000_000

# Content decides the format, not the name. Formats that Pillow hands to other programs are out.
_FORMAT_OF = {
    suffix: kind
    for suffix, kind in Image.registered_extensions().items()
    if suffix in IMAGE_SUFFIXES
}
_FORMATS = sorted(set(_FORMAT_OF.values()), key=lambda kind: kind != "JPEG")

Mode = Literal["RGB", "L"]


def open_image(source: Path | bytes, mode: Mode = "RGB", name: str | None = None) -> Image.Image:
    """Decode a file or its bytes into an upright 8-bit image, on white where it is transparent."""
    name = name or (str(source) if isinstance(source, Path) else "The image")
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return _to_8_bits(image, mode)
    except FileNotFoundError:
        problem = "does not exist. Restore it, or remove its entry"
    except Image.DecompressionBombError:
        problem = f"has more than {MAX_PIXELS:,} pixels. Scale it down"
    except UnidentifiedImageError:
        problem = "is not an image that can be read. Save it as JPEG or PNG, or remove it"
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file
        problem = f"cannot be read ({getattr(error, 'strerror', None) or error}). Replace it"
    raise UnreadableSample(f"{name} {problem}.")


def read_image(source: Path | bytes, mode: Mode = "RGB", name: str | None = None) -> np.ndarray:
    """`open_image` as uint8 pixels: height × width × 3, or height × width for mode "L"."""
    return np.array(open_image(source, mode, name))


def write_image(path: Path, pixels: np.ndarray) -> None:
    """Write RGB or grey pixels atomically, in the format of the name's ending."""
    with atomic_write(path, sync=False) as file:
        Image.fromarray(pixels).save(file, _FORMAT_OF[path.suffix.lower()], quality=95)


def _to_8_bits(image: Image.Image, mode: Mode) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips 16-bit values at 255, which whitens nearly everything.
        scale = 255 if image.mode == "F" else 1 / 257
        image = Image.fromarray((np.asarray(image) * scale).round().clip(0, 255).astype(np.uint8))
    elif image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert(mode)
