"""Files of several pages: PDF and TIFF."""

import contextlib
import importlib.util
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import UnreadableSample, require
from common.files import refuse_empty
from common.formats.folders import read_bytes
from common.formats.images import Mode, StoredImage

_ONE_AT_A_TIME = threading.Lock()
"""PDFium is not safe in threads."""
_SIDE = 3500
"""Pixels on the longer side of a PDF's page: A4 at 300 dpi. Its stated size is often wrong."""


def page_numbers(path: Path) -> range:
    """From 1. Empty for a plain image, and so for a TIFF of one page."""
    if path.suffix.lower() == ".pdf":
        with _open_pdf(path) as pdf:
            return range(1, len(pdf) + 1)
    count = len(StoredImage(path).frames) if path.suffix.lower() in (".tif", ".tiff") else 1
    return range(1, count + 1) if count > 1 else range(0)


def read_page(path: Path, number: int, mode: Mode) -> np.ndarray:
    if path.suffix.lower() != ".pdf":
        return np.array(StoredImage(path, f"{path}, page {number},", number - 1).decode(mode))
    with _open_pdf(path) as pdf:
        page = pdf[number - 1]
        return np.array(page.render(_SIDE / max(page.get_size())).to_pil().convert(mode))


@contextlib.contextmanager
def _open_pdf(path: Path) -> Iterator[Any]:
    require(
        importlib.util.find_spec("pypdfium2"),
        f"{path} is a PDF, which needs one more package: pip install pypdfium2",
    )
    refuse_empty(path)
    import pypdfium2

    try:
        source = path if path.is_file() else read_bytes(path)  # it may lie in an archive
        with _ONE_AT_A_TIME, contextlib.closing(pypdfium2.PdfDocument(source)) as pdf:
            yield pdf
    except pypdfium2.PdfiumError as error:
        raise UnreadableSample(
            f"{path} cannot be read as a PDF ({error}). Save it again, without a password."
        ) from None
