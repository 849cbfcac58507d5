"""Transcripts in one spelling, whichever way they were typed and saved."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from common.errors import UserError, require
from common.formats.parquet import TEXT_COLUMN
from common.formats.sidecars import json_field
from common.formats.text import read_text

# Control characters, byte order marks and direction marks: nothing on a page shows them.
_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\u200b\u200e\u200f\ufeff]")


def clean(text: str, keep_line_breaks: bool = False) -> str:
    """Compose the accents, and collapse white space into single spaces or line breaks."""
    text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
    lines = (" ".join(line.split()) for line in text.splitlines())
    return ("\n" if keep_line_breaks else " ").join(filter(None, lines))


def read_transcript(path: Path, keep_line_breaks: bool = False) -> str:
    text = json_field(path, TEXT_COLUMN) if path.suffix == ".json" else read_text(path)
    if text is None:
        raise UserError(f'{path} has no "text". Add it, or write {path.stem}.txt beside it.')
    require("\0" not in text, f"{path} is not UTF-8 text. Save it as UTF-8.")  # bare UTF-16
    return clean(text, keep_line_breaks)


@dataclass(frozen=True)
class Spelling:
    """How a model's texts differ from `clean` ones, in training and in scoring alike."""

    normalization: Literal["NFC", "NFD", "NFKD"] = "NFC"
    deleted: str = ""

    def __call__(self, text: str) -> str:
        if self == Spelling():
            return text
        gone = dict.fromkeys(map(ord, self.deleted))
        # Before and after, so that a composed letter and a bare accent can both be named.
        text = unicodedata.normalize(self.normalization, text.translate(gone)).translate(gone)
        return "\n".join(filter(None, (" ".join(line.split()) for line in text.split("\n"))))
