"""Transcripts that were corrected by hand. They follow their lines when pages are cut again."""

import functools
import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from common.errors import UserError, name_some
from common.files import refuse_newer_format, write_json
from common.formats.folders import exists, read_bytes
from common.formats.text import read_json, read_text
from common.logs import log
from common.scripts.preparing.jobs import checksum_of
from common.scripts.preparing.records import Record

from .cropping import Piece

FORMAT_VERSION = 1

Sample = Sequence[str]
"""Its name, a digest of its pixels, and the text that its source gave it."""


def describe(piece: Piece) -> Sample:
    return [piece.name, hashlib.sha256(piece.pixels.tobytes()).hexdigest()[:16], piece.text]


class Corrections:
    """They wait in `corrections.json` from when a page's files are removed until it has new ones.

    A record's facts are its `page`, its `samples`, and the corrections that it has `taken`.
    """

    def __init__(self, out: Path, pages: Iterable[str]) -> None:
        self._out, self._path, self._pages = out, out / "corrections.json", set(pages)

    def collect(self, records: list[Record]) -> None:
        waiting, beside = self._read(), []
        for record in records:
            page, samples = record.facts["page"], record.facts["samples"]
            for (name, pixels, text), keys in zip(samples, _own_keys(samples), strict=True):
                files = [self._out / f"{name}{ending}" for ending in (".gt.txt", ".txt")]
                if not (file := next(filter(exists, files), None)):
                    continue
                if file == files[0]:
                    beside.append(file)
                identity, corrected = f"{page} {pixels} {text}", read_text(file).removesuffix("\n")
                waiting.pop(identity, None)
                if corrected != text:
                    facts = {"was": name, "page": page, "source_text": text, "keys": keys}
                    waiting[identity] = {"corrected": corrected, **facts}
        self._save(waiting, beside)

    def _save(self, waiting: dict[str, Any], beside: list[Path]) -> None:
        self._write(waiting)
        vars(self).pop("_by_key", None)
        for file in beside:  # or it would stand for whichever line gets that name
            file.rename(file.with_name(f"{file.name}.old"))
            log.info(f"{file} is now {file.name}.old. Its text goes into its line's new .txt.")

    def take(self, page: str, samples: Sequence[Sample]) -> dict[str, tuple[str, str]]:
        """For each of a page's samples that has a correction: its identity, and the text."""
        taken: dict[str, tuple[str, str]] = {}
        own_keys = _own_keys(samples)
        for kind in ("both", "pixels", "text"):
            for (name, _, text), keys in zip(samples, own_keys, strict=True):
                key = next((key for key in keys if key.startswith(kind)), "")
                for identity, row in self._by_key.get(key, []):
                    has_moved = kind == "both" and row["page"] not in self._pages
                    is_free = name not in taken and identity not in dict(taken.values())
                    if is_free and (row["page"] == page or has_moved):
                        taken[name] = identity, row["corrected"]
                        if text not in (row["source_text"], row["corrected"]):
                            log.warning(f"{name}.txt keeps its correction, though {page} changed.")
        return taken

    def conclude(self, records: Iterable[Record]) -> None:
        """Forget those that have found their line, and name the others."""
        taken = {identity for record in records for identity in record.facts["taken"]}
        self._write(waiting := {k: row for k, row in self._read().items() if k not in taken})
        if waiting:
            log.warning(
                f"{len(waiting):,} transcript(s) were corrected by hand, and their lines are gone: "
                f"{name_some([row['was'] for row in waiting.values()])}. {self._path} keeps them."
            )

    @functools.cached_property
    def _by_key(self) -> dict[str, list[tuple[str, Any]]]:
        found: dict[str, list[tuple[str, Any]]] = {}
        for identity, row in self._read().items():
            for key in row["keys"]:
                found.setdefault(key, []).append((identity, row))
        return found

    def _read(self) -> dict[str, Any]:
        if not self._path.exists():
            return {}
        stored = read_json(self._path)
        try:
            refuse_newer_format(self._path, stored["format_version"], FORMAT_VERSION)
            return dict(stored["corrections"])
        except (KeyError, TypeError, ValueError):
            raise UserError(f"{self._path} is not prepare.py's. Move it elsewhere.") from None

    def _write(self, waiting: dict[str, Any]) -> None:
        if waiting:
            write_json(self._path, {"format_version": FORMAT_VERSION, "corrections": waiting})
        else:
            self._path.unlink(missing_ok=True)


class TableCorrections(Corrections):
    """Of a Parquet table's rows. They follow their images, and stay in the file for good."""

    def __init__(self, out: Path) -> None:
        super().__init__(out, ())

    def collect(self, records: list[Record]) -> None:
        waiting, beside = self._read(), []
        for files in (record.files for record in records):
            for image in (name for name in files if not name.endswith(".txt")):
                stem = image.rpartition(".")[0]
                own, other = self._out / f"{stem}.txt", self._out / f"{stem}.gt.txt"
                if other.exists():
                    beside.append(other)
                is_edited = own.is_file() and checksum_of(own) != files.get(f"{stem}.txt")
                if (is_edited or other.exists()) and exists(self._out / image):
                    key = _key_of(read_bytes(self._out / image))
                    text = read_text(other if other.exists() else own).removesuffix("\n")
                    waiting[key] = {"corrected": text, "was": stem, "keys": [key]}
        self._save(waiting, beside)

    def text_of(self, image: bytes, stated: str) -> str:
        found = self._by_key and self._by_key.get(_key_of(image))
        return found[0][1]["corrected"] if found else stated


def _key_of(image: bytes) -> str:
    return f"file {hashlib.sha256(image).hexdigest()[:16]}"


def _own_keys(samples: Sequence[Sample]) -> list[list[str]]:
    """What tells each sample from the others on its page: its pixels, its text, or both."""
    keys = [(f"both {p} {text}", f"pixels {p}", f"text {text}") for _, p, text in samples]
    uses = Counter(key for some in keys for key in some)
    return [[key for key in some if uses[key] == 1] for some in keys]
