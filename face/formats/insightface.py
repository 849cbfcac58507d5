"""InsightFace's two binary formats: training sets in MXNet's RecordIO, and pairs in a pickle.

The first is `train.rec` with its `train.idx`. The second, `NAME.bin`, is read without running code.
"""

import io
import itertools
import pickle
import pickletools
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from common.errors import UnreadableSample, UserError, require
from common.files import atomic_write, kind_of, refuse_empty, write_text
from common.formats.archives import refuse_too_large
from common.formats.cached import Arrays, cached_arrays, in_users_cache
from common.formats.folders import is_file, read_bytes, span_of, stamp_of_files
from common.formats.text import read_integer_table
from common.logs import progress_bar

from .faces import SIZE, Faces

MAGIC = struct.pack("<I", 0xCED7230A)
_FRAME = struct.Struct("<4sI")  # the magic; a 3-bit part flag above a 29-bit length
_HEADER = struct.Struct("<IfQQ")  # the number of array labels, the scalar label, two ids
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
_EXACT_IN_FLOAT32 = 2**24
_LABELS_ONLY = _HEADER.size + 8
"""The bytes of a payload up to its second label."""
_LABELS_VERSION = 1


class Record(NamedTuple):
    labels: tuple[float, ...]
    has_label_array: bool
    image: bytes
    end: int
    """The offset at which the next record starts."""


class RecordFaces(Faces):
    """The images in a RecordIO file, with the label of each in `stored_labels`."""

    def __init__(self, path: Path) -> None:
        self.path, index_path = path, path.with_suffix(".idx")
        require(is_file(path), f"No file {path}. Check the path.")
        refuse_empty(path)
        require(is_file(index_path), f"{path} needs its index, {index_path}. Put it there.")
        self._file = span_of(path)
        refuse_too_large(path, self._file)
        table = read_integer_table(index_path, ("key", "offset"))
        keys, offsets = table[np.argsort(table[:, 0], kind="stable")].T
        del table
        require(np.diff(keys).all(), f"{index_path} lists a key twice. Download it again.")
        try:
            require(
                self._read(offsets.max(), _LABELS_ONLY).end >= self._file.size,
                f"{index_path} stops before the end of {path}. Copy or download it again.",
            )
            self._find_images(keys, offsets)
        except UnreadableSample as error:
            raise UserError(f"{error} Copy or download it and {index_path.name} again.") from None

    def __len__(self) -> int:
        return len(self._offsets)

    def name(self, index: int) -> str:
        return f"{self.path} (record at byte {self._offsets[index]})"

    def source(self, index: int) -> bytes:
        record = self._read(self._offsets[index])
        if record.labels[0] != self.stored_labels[index]:
            raise UnreadableSample(f"{self.name(index)} has a damaged label.")
        return record.image

    def files(self) -> Iterator[str]:
        yield str(self.path)

    def _find_images(self, keys: np.ndarray, offsets: np.ndarray) -> None:
        people = np.empty(0, np.int64)
        if keys[0] == 0 and (header := self._read(offsets[0], _LABELS_ONLY)).has_label_array:
            is_image = (keys >= 1) & (keys < header.labels[0])
            require(
                is_image.sum() >= header.labels[0] - 1 or header.labels[0] > _EXACT_IN_FLOAT32,
                f"{self.path.with_suffix('.idx')} lacks some of the images that {self.path.name} "
                "announces. Copy or download it again.",
            )
            offsets, people = offsets[is_image], offsets[keys >= header.labels[0]]
            if len(people) and not self._read(people[0], _LABELS_ONLY).has_label_array:
                raise UnreadableSample(f"{self.path} holds more images than its record 0 says.")
        require(len(offsets), f"{self.path} holds no images. Give another data set.")
        self._offsets = np.ascontiguousarray(offsets)

        def find_labels() -> Arrays:
            labels = self._labels_by_person(people)
            return {"labels": self._labels_by_image() if labels is None else labels}

        stamp = stamp_of_files((self.path, self.path.with_suffix(".idx")))
        places = [in_users_cache(self.path.with_suffix(".labels"), "indexes")]
        self.stored_labels = cached_arrays(places, stamp, _LABELS_VERSION, find_labels)["labels"]

    def _labels_by_person(self, people: np.ndarray) -> np.ndarray | None:
        """Labels from the records that give each person's range of keys, if these are in order.

        That takes a few reads a person instead of one an image. `source` checks each label.
        """
        ranges = [self._read(offset, _LABELS_ONLY).labels for offset in people]
        bounds = np.array([key for each in ranges for key in each]) - 1
        if not (len(bounds) and np.isfinite(bounds).all()):
            return None
        # float32 rounds large keys, so the labels on both sides tell where a person really ends.
        bounds = np.unique([0, *bounds.clip(0, len(self)), len(self)]).astype(np.int64)
        near = np.unique((bounds[:, None] + np.arange(-2, 2)).clip(0, len(self) - 1))
        labels = self._labels_at(self._offsets[near])
        gaps, steps = np.diff(near), np.diff(labels)
        if (labels < 0).any() or steps[gaps > 1].any():
            return None
        return np.repeat(labels, np.append(gaps, 1))

    def _labels_by_image(self) -> np.ndarray:
        labels = self._labels_at(self._offsets)
        require(
            labels.max() >= 0 and (labels < 0).mean() <= 0.01 + 1 / len(labels),
            f"{self.name(int(labels.argmin()))} and {(labels < 0).sum() - 1:,} more have no "
            "readable label. Copy or download the file again.",
        )
        # A damaged record gets any label: reading it fails later, where it is counted and named.
        return np.where(labels < 0, labels.max(), labels)

    def _labels_at(self, offsets: Iterable[int]) -> np.ndarray:
        def label(offset: int) -> int:
            try:
                value = self._read(offset, _LABELS_ONLY).labels[0]
            except UnreadableSample:
                return -1
            return int(value) if 0 <= value < 2**31 and value.is_integer() else -1

        return np.fromiter(map(label, progress_bar(offsets, desc="Reading labels")), np.int32)

    def _read(self, offset: int, most: int = 1 << 29) -> Record:
        damaged = f"{self.path} is truncated or damaged in the record at byte {offset}."
        parts: list[bytes] = []
        position, flag = int(offset), _MIDDLE
        while flag not in (_WHOLE, _LAST):
            magic, word = _FRAME.unpack(self._bytes(position, _FRAME.size, damaged))
            flag, length = divmod(word, 1 << 29)
            start = position + _FRAME.size
            expected = (_MIDDLE, _LAST) if parts else (_WHOLE, _FIRST)
            if magic != MAGIC or flag not in expected or start + length > self._file.size:
                raise UnreadableSample(damaged)
            parts.append(self._bytes(start, min(length, most), damaged))
            position = start + length + -length % 4
        payload = MAGIC.join(parts)
        try:
            count, label, _, _ = _HEADER.unpack_from(payload)
            labels = struct.unpack_from(
                f"<{min(count, (most - _HEADER.size) // 4)}f", payload, _HEADER.size
            ) or (label,)
        except struct.error:
            raise UnreadableSample(damaged) from None
        return Record(labels, count > 0, payload[_HEADER.size + 4 * count :], position)

    def _bytes(self, offset: int, length: int, damaged: str) -> bytes:
        if not 0 <= offset <= self._file.size - length:
            raise UnreadableSample(damaged)
        return self._file.read_part(self.path, offset, length)


def write_recordio(folder: Path, people: Iterable[Iterable[bytes]]) -> int:
    """Pack each person's encoded images as InsightFace does. Returns the number of images."""
    offsets: dict[int, int] = {}
    bounds = [1]
    with atomic_write(folder / "train.rec") as file:
        for label, images in enumerate(people):
            for key, image in enumerate(images, bounds[-1]):
                offsets[key] = _write(file, _HEADER.pack(0, label, key, 0) + image)
            bounds.append(len(offsets) + 1)
        end, count = bounds[-1], len(bounds) - 1
        # Keys are stored as float32. Past its range, the layout without these records is used.
        if end + count <= _EXACT_IN_FLOAT32:
            ranges = [(end, end + count), *itertools.pairwise(bounds)]
            for key, span in zip([0, *range(end, end + count)], ranges, strict=True):
                offsets[key] = _write(file, _HEADER.pack(2, 0, key, 0) + struct.pack("<2f", *span))
        # An earlier train.rec goes first, so that it is never seen with the new index.
        (folder / "train.rec").unlink(missing_ok=True)
        write_text(folder / "train.idx", "".join(f"{k}\t{at}\n" for k, at in offsets.items()))
        write_text(folder / "property", f"{count},{SIZE},{SIZE}")
    return end - 1


def _write(file: BinaryIO, payload: bytes) -> int:
    """A payload is split wherever one of its words is the magic."""
    offset, words = file.tell(), np.frombuffer(payload, "S4", count=len(payload) // 4)
    cuts = (4 * np.flatnonzero(words == MAGIC)).tolist()
    parts = [payload[cut + 4 : end] for cut, end in itertools.pairwise([-4, *cuts, len(payload)])]
    flags = [_WHOLE] if len(parts) == 1 else [_FIRST, *[_MIDDLE] * (len(parts) - 2), _LAST]
    for flag, part in zip(flags, parts, strict=True):
        file.write(_FRAME.pack(MAGIC, flag << 29 | len(part)) + part + bytes(-len(part) % 4))
    return offset


_NUMBER_TYPES = {"b1", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8"}


def read_bin(path: Path) -> tuple[list[bytes], np.ndarray]:
    """The encoded images, two for each pair, and whether each pair is one person."""
    try:
        content = read_bytes(path)
        # The unpickler would allocate whatever size is announced. This walk checks each first.
        for operation, value, _ in pickletools.genops(content):
            if operation.name.endswith("PUT") and (value or 0) > len(content):
                raise ValueError
        # "bytes" keeps Python 2's strings, which are the images, undecoded.
        images, same = _Unpickler(io.BytesIO(content), encoding="bytes").load()
        images = [image if type(image) is bytes else _image_bytes(image) for image in images]
        same = np.array([float(flag) for flag in same])
    except _Forbidden as name:
        raise UserError(
            f"{path} names the Python object {name}, so opening it could run code. "
            "Use a .bin file that holds only images and booleans."
        ) from None
    except OSError:
        raise
    except Exception:  # a damaged pickle raises nearly anything
        problem = f"{kind}, and" if (kind := kind_of(path)) else "truncated, damaged or"
        raise UserError(
            f"{path} is {problem} not a pickle of (images, same). Download it again."
        ) from None
    require(
        len(images) == 2 * len(same) > 0 and np.isin(same, (0, 1)).all(),
        f"{path} holds {len(images):,} images and {len(same):,} labels. "
        "It needs two images and one true or false for each pair.",
    )
    return images, same.astype(bool)


def _image_bytes(image: Any) -> bytes:
    return image.values.tobytes() if isinstance(image, _Array) else bytes(memoryview(image))


# The pickle never reaches NumPy: these stand-ins rebuild flat arrays of plain numbers from their
# bytes. NumPy's own constructors would also build arrays of raw pointers.


class _Dtype:
    def __init__(self, code: str | bytes, *_: Any) -> None:
        self.code = code.decode() if isinstance(code, bytes) else code

    def __setstate__(self, _: Any) -> None:
        pass


class _Array:
    def __init__(self, *_: Any) -> None:
        self.values = np.empty(0, np.uint8)

    def __setstate__(self, state: tuple) -> None:
        self.values = _from_buffer(state[-1], state[-3])

    def __iter__(self) -> Any:
        return iter(self.values)


def _from_buffer(data: bytes, dtype: _Dtype, *_: Any) -> np.ndarray:
    if dtype.code not in _NUMBER_TYPES:
        raise _Forbidden(f"numpy.dtype({dtype.code!r})")
    return np.frombuffer(data, dtype.code)


_ALLOWED: dict[tuple[str, str], Callable[..., Any]] = {
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): _Array,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): lambda dtype, data: _from_buffer(data, dtype).item(),
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
    # How Python 3 writes bytes in the protocols that Python 2 reads.
    ("_codecs", "encode"): lambda text, _: text.encode("latin-1"),
}


class _Forbidden(Exception):
    pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = _ALLOWED.get((module.replace("numpy._core", "numpy.core"), name))
        if found is None:
            raise _Forbidden(f"{module}.{name}")
        # A fresh function each time: a pickle can set attributes on whatever it is handed.
        return lambda *arguments: found(*arguments)
