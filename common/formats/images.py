"""The image reader and writer."""

import contextlib
import functools
import io
import math
import os
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import ExifTags, Image, ImageSequence, UnidentifiedImageError

from ..doubts import doubt
from ..errors import UnreadableSample, UserError
from ..files import atomic_write, reading
from .archive_index import known_member
from .folders import open_file, span_of
from .held import HELD
from .names import IMAGE_SUFFIXES

MAX_PIXELS = 150_000_000
_SMALL_FILE = 128_000
"""Bytes. An intact JPEG of MAX_PIXELS needs more."""

# Content decides the format, not the name. Formats that Pillow hands to other programs are out.
_FORMAT_OF = {
    suffix: kind
    for suffix, kind in Image.registered_extensions().items()
    if suffix in IMAGE_SUFFIXES
}
_FORMATS = sorted({*_FORMAT_OF.values(), "JPEG2000"}, key=lambda kind: kind != "JPEG")
_TURN = Image.Transpose
_UPRIGHT = {
    **{2: _TURN.FLIP_LEFT_RIGHT, 3: _TURN.ROTATE_180, 4: _TURN.FLIP_TOP_BOTTOM},
    **{5: _TURN.TRANSPOSE, 6: _TURN.ROTATE_270, 7: _TURN.TRANSVERSE, 8: _TURN.ROTATE_90},
}
"""For each of EXIF's orientations."""
_ROWS_AT_ONCE = 128
_SUBFILE_TYPE = ExifTags.Base.NewSubfileType
# Of damaged metadata, and of sizes that we limit ourselves. Catching them is not safe in threads.
warnings.filterwarnings("ignore", module=r"PIL\.")

Mode = Literal["RGB", "L"]


class StoredImage:
    """A file or its bytes, of which only the header is read so far. A TIFF may have pages."""

    def __init__(
        self, source: Path | bytes, name: str | None = None, page: int | None = None
    ) -> None:
        self._source, self._page = source, page
        self._name = name or (source if isinstance(source, Path) else "The image")
        with self._reading():
            self._image = _open(source)
            self._image.filename = ""  # with a name Pillow maps the file, and garbles turned TIFFs
            if page is not None:
                self._image.seek(self.frames[page])
            if self._image.width * self._image.height > MAX_PIXELS:
                self._image.close()
                raise Image.DecompressionBombError

    @functools.cached_property
    def frames(self) -> list[int]:
        """Those that are pages, and neither a preview nor a mask."""
        if self._image.format != "TIFF" or not self._image.is_animated:
            return [0]
        with self._reading():
            each = enumerate(ImageSequence.Iterator(self._image))
            pages = [n for n, frame in each if not frame.getexif().get(_SUBFILE_TYPE, 0) & 0b101]
            self._image.seek(0)
        return pages or [0]

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height, once it is upright."""
        with self._reading():
            if self._image.format == "PNG":  # its EXIF may follow its pixels
                self._image.load()
            return self._image.size[::-1] if self.orientation() >= 5 else self._image.size

    def decode(self, mode: Mode = "RGB", scale: float = 1.0) -> Image.Image:
        """Upright, in 8 bits, and on white where it is transparent.

        A JPEG that is only needed at `scale` times its size is decoded faster, at a half, a quarter
        or an eighth of it, and never smaller than asked.
        """
        if self._page is None and len(self.frames) > 1:
            doubt(
                f"{self._name} has {len(self.frames)} pages, and only the first would be read. "
                "Save each as a file."
            )
        with self._reading(), self._image as image:
            if scale <= 0.5:
                image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
            image.load()
            turn, plain = _UPRIGHT.get(self.orientation()), to_8_bits(image, mode)
            return plain if turn is None else plain.transpose(turn)

    def rgb_pixels(self, scale: float = 1.0) -> np.ndarray:
        """`decode` as an array. OpenCV is quicker with a plain JPEG."""
        image: Any = self._image
        if scale > 0.5 and (image.format, image.mode, self.orientation()) == ("JPEG", "RGB", 1):
            with self._reading():
                image.fp.seek(0)
                if (pixels := _decode_jpeg(image.fp.read())) is not None:
                    image.close()
                    return pixels
        return np.array(self.decode(scale=scale))

    def decode_for(self, width: int, height: int, mode: Mode = "RGB") -> Image.Image:
        """`decode`, for an image that will be resized to this."""
        if max(self._image.size) < 2 * min(width, height):
            return self.decode(mode)
        return self.decode(mode, max(width / self.size[0], height / self.size[1]))

    def orientation(self) -> int:
        """EXIF's, which `decode` applies. With 1 the stored pixels are upright."""
        with contextlib.suppress(Exception):  # damaged EXIF raises many kinds, and spoils no pixel
            orientation = self._image.getexif()[ExifTags.Base.Orientation]
            if orientation in _UPRIGHT and self._image.format != "TIFF":  # which turns itself
                return int(orientation)
        return 1

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with reading(self._name):
                yield
            return
        except UserError:  # its archive's fault, or the machine's
            raise
        except FileNotFoundError:
            problem = "does not exist. Restore it, or remove its entry"
        except Image.DecompressionBombError:
            problem = f"has more than {MAX_PIXELS:,} pixels. Scale it down"
        except UnidentifiedImageError:
            problem = "is not an image that can be read. Save it as JPEG or PNG, or remove it"
            source = self._source
            if not (span_of(source).size if isinstance(source, Path) else source):
                problem = "is empty. Restore it, or remove it"
        except Exception as error:  # Pillow's decoders raise many kinds for a damaged file
            problem = f"cannot be read ({getattr(error, 'strerror', None) or error}). Replace it"
        raise UnreadableSample(f"{self._name} {problem}.")


def as_stored(upright: Image.Image, orientation: int) -> Image.Image:
    """Undo an EXIF orientation."""
    return upright.transpose(_UPRIGHT[{6: 8, 8: 6}.get(orientation, orientation)])


def _open(source: Path | bytes) -> Any:
    if HELD and isinstance(source, Path) and (pixels := HELD.get(str(source))) is not None:
        return Image.fromarray(pixels)
    if isinstance(source, bytes):
        return Image.open(io.BytesIO(source), formats=_FORMATS)
    if (member := known_member(source)) and member.span:
        return Image.open(member.span.open(source), formats=_FORMATS)
    try:
        return Image.open(source, formats=_FORMATS)  # given a path, Pillow closes the file itself
    except (FileNotFoundError, NotADirectoryError):
        return Image.open(open_file(source), formats=_FORMATS)


def open_image(source: Path | bytes, mode: Mode = "RGB", name: str | None = None) -> Image.Image:
    """Decode a file or its bytes into an upright 8-bit image, on white where it is transparent."""
    return StoredImage(source, name).decode(mode)


def read_square(source: Path | str | bytes, side: int, name: str | None = None) -> np.ndarray:
    """RGB pixels, resized to side × side."""
    if not isinstance(source, bytes) and (member := known_member(source)) and member.span:
        source, name = member.span.read(source), name or str(source)
    pixels = _decode_small_jpeg(source)
    if pixels is None:
        stored = StoredImage(Path(source) if isinstance(source, str) else source, name)
        return to_square(stored.decode_for(side, side), side)
    return pixels if pixels.shape[:2] == (side, side) else to_square(Image.fromarray(pixels), side)


def _decode_small_jpeg(source: Path | str | bytes) -> np.ndarray | None:
    """On a face crop, Pillow's Python takes longer than the decoding. None for any other file."""
    if not isinstance(source, bytes):
        try:
            file = os.open(source, os.O_RDONLY)  # three calls to the file system; open() makes more
            try:
                source = os.read(file, _SMALL_FILE)
            finally:
                os.close(file)
        except OSError:
            return None
    return _decode_jpeg(source) if len(source) < _SMALL_FILE else None


def _decode_jpeg(content: bytes) -> np.ndarray | None:
    """None unless it is whole. OpenCV would fill in the rest, where Pillow names the fault."""
    import cv2

    if content[:2] != b"\xff\xd8" or content[-2:] != b"\xff\xd9":
        return None
    try:
        return cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB)
    except cv2.error:
        return None


def to_square(image: Image.Image, side: int) -> np.ndarray:
    if image.size != (side, side):
        image = image.resize((side, side), Image.Resampling.BILINEAR)
    return np.array(image)


def read_image(source: Path | bytes, mode: Mode = "RGB", name: str | None = None) -> np.ndarray:
    """`open_image` as uint8 pixels: height × width × 3, or height × width for mode "L"."""
    return np.array(open_image(source, mode, name))


def write_image(path: Path, pixels: np.ndarray) -> None:
    """Write RGB or grey pixels atomically, in the format of the name's ending."""
    with atomic_write(path, sync=False) as file:
        file.write(encode_image(pixels, path.suffix))


def encode_image(pixels: np.ndarray, suffix: str) -> bytes:
    # On scans and photos, a PNG of run lengths is as small, and several times as quick.
    settings: dict[str, Any] = {"quality": 95, "compress_type": zlib.Z_RLE}
    Image.fromarray(pixels).save(file := io.BytesIO(), _FORMAT_OF[suffix.lower()], **settings)
    return file.getvalue()


def to_8_bits(image: Image.Image, mode: Mode) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        _refuse_other_range(image)
        # Pillow's own conversion clips 16-bit values at 255, which whitens nearly everything.
        scale, grey = 255 if image.mode == "F" else 1 / 257, Image.new("L", image.size)
        for top in range(0, image.height, _ROWS_AT_ONCE):  # whole, a scan's floats take a gigabyte
            rows = np.asarray(image.crop((0, top, image.width, top + _ROWS_AT_ONCE))) * scale
            grey.paste(Image.fromarray(rows.round().clip(0, 255).astype(np.uint8)), (0, top))
        image = grey
    elif image.mode == "La":
        return to_8_bits(image.convert("LA"), mode)
    elif image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _refuse_other_range(image: Image.Image) -> None:
    """32 bits do not say where white is. Read otherwise, these would be all black or all white."""
    if image.mode in ("I", "F"):
        most: Any = image.getextrema()[1]
        if most > 2 if image.mode == "F" else not (most == 0 or 255 < most < 2**16):
            raise ValueError(
                f"its mode is {image.mode} with values up to {most:g}, where white is taken to be "
                f"{1 if image.mode == 'F' else '65,535'}; convert it to 8 bits"
            )
