"""InsightFace's verification `.bin` files: a pickle of `(images, same)`, read safely."""

import io
import pickle
import pickletools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import UserError, require
from common.files import kind_of
from common.formats.folders import read_bytes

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
    return bytes(memoryview(getattr(image, "values", image)))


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
