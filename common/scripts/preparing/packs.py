"""With --pack, the jobs' files go into a few large tars, which follow from those files alone.

Each rank appends its finished files to a heap of its own, which a kill cannot spoil. At the end
rank 0 writes the tars whose contents have changed, and only then puts them in place.
"""

import json
import os
import tarfile
import uuid
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from ...errors import UserError, require
from ...files import atomic_write, refuse_newer_format, write_json, writing
from ...formats.archive_index import mount_at
from ...formats.archives import PACK_RECORD, LargeFile, Span, list_archive
from ...formats.names import WORK
from ...formats.text import read_json
from .jobs import files_in

FORMAT_VERSION = 1
PACK_BYTES = 1 << 30
_PACKS = "pack-[0-9][0-9][0-9][0-9][0-9].tar"

File = tuple[str, int | None]
"""A path in --out, and the checksum of what belongs there."""


class Packs:
    def __init__(self, out: Path, folder: str, unit: str) -> None:
        self.folder, self._prefix = out / folder, f"{folder}/" if folder else ""
        self._work = out / WORK / f"{unit}.packs"
        self._heap: Path | None = None

    def exist(self) -> bool:
        return self._work.exists() or any(map(_is_ours, self.folder.glob(_PACKS)))

    def files(self) -> set[File]:
        """What is stored so far."""
        self._put_in_place()
        stored = {file for pack in self._packs() for file in self._record(pack)}
        return stored.union(file for file, _ in self._in_heaps())

    def add(self, draft: Path) -> tuple[dict[str, int | None], int]:
        """Store a job's files. Returns their checksums, and their size."""
        rows = []
        with writing(self._work):
            if not self._heap or self._heap.stat().st_size >= PACK_BYTES:
                self._work.mkdir(exist_ok=True)
                self._heap = self._work / f"{uuid.uuid4().hex}.heap"
            with self._heap.open("ab") as heap:
                for path in files_in(draft):
                    content, name = path.read_bytes(), path.relative_to(draft).as_posix()
                    rows.append((name, zlib.crc32(content), heap.tell(), len(content)))
                    heap.write(content)
            with self._heap.with_suffix(".rows").open("a") as file:
                file.write(json.dumps(rows) + "\n")
        return {name: checksum for name, checksum, *_ in rows}, sum(row[-1] for row in rows)

    def write(self, wanted: Iterable[File], watch: Callable[[Iterable], Iterable]) -> None:
        """Make the tars hold just these files, as far as they are stored."""
        records = {pack: self._record(pack) for pack in self._packs()}
        wanted, places = sorted(wanted), dict(self._in_heaps())
        finished = [file for pack in sorted(self.folder.glob(_PACKS)) for file in records[pack]]
        if finished == wanted and not self._work.exists():
            return
        for pack, files in records.items():
            spans = list_archive(str(pack), Span.whole(str(pack)), notes=[], doubts=[])
            places |= {file: spans[file[0].removeprefix(self._prefix)] for file in files}
        groups = list(_groups([file for file in wanted if file in places], places))
        uses = Counter(places[file].file.path for group in groups for file in group)

        names = [f"pack-{number:05d}.tar" for number in range(len(groups))]
        ready = {}
        for name, group in zip(names, groups, strict=True):
            same = (pack for pack, files in records.items() if files == group)
            done = next((p for p in same if p.parent == self._work or p.name == name), None)
            ready[name] = (done or self._write_pack(group, places, watch)).name
            for file in group:  # or the whole would need twice its space
                uses[source := places[file].file.path] -= 1
                if not uses[source] and source.endswith(".heap"):
                    Path(source).with_suffix(".rows").unlink()
                    os.truncate(source, 0)  # it is still open
        write_json(self._work / "ready.json", ready)
        self._put_in_place()

    def _write_pack(
        self, files: list[File], places: Mapping[File, Span], watch: Callable[[Iterable], Iterable]
    ) -> Path:
        path = self._work / f"{uuid.uuid4().hex}.tar"
        checksums = {name.removeprefix(self._prefix): checksum for name, checksum in files}
        record = json.dumps({"format_version": FORMAT_VERSION, "files": checksums}).encode()
        with atomic_write(path) as tar:

            def write(name: str, content: bytes) -> None:
                header = tarfile.TarInfo(name)  # no time and no owner, so that two runs agree
                header.size = len(content)
                tar.write(header.tobuf(encoding="utf-8"))
                tar.write(content + bytes(-len(content) % tarfile.BLOCKSIZE))

            write(PACK_RECORD, record)
            for file in watch(files):
                content = (span := places[file]).read(file[0])
                require(
                    zlib.crc32(content) == file[1],
                    f"{span.file.path} is damaged. Remove it, and run the same command again.",
                )
                write(file[0].removeprefix(self._prefix), content)
            tar.write(bytes(2 * tarfile.BLOCKSIZE))
        return path

    def _put_in_place(self) -> None:
        """After a kill, each step of this may be repeated."""
        if not (plan := self._work / "ready.json").exists():
            return
        ready = read_json(plan)
        self.folder.mkdir(exist_ok=True)
        for name, draft in ready.items():
            if (self._work / draft).exists():
                (self._work / draft).replace(self.folder / name)
        for pack in self.folder.glob(_PACKS):
            if pack.name not in ready:
                pack.unlink()
        for file in sorted(self._work.iterdir(), key=lambda file: file.suffix != ".rows"):
            file.unlink()
        self._work.rmdir()
        mount_at(self.folder, recheck=True)

    def _packs(self) -> list[Path]:
        return [*sorted(self._work.glob("[!.]*.tar")), *sorted(self.folder.glob(_PACKS))]

    def _record(self, pack: Path) -> list[File]:
        require(_is_ours(pack), f"prepare.py did not write {pack}. Move it elsewhere.")
        try:
            with tarfile.TarFile(pack) as tar:
                record = json.load(tar.extractfile(tar.next()))  # type: ignore[arg-type]
            refuse_newer_format(pack, record["format_version"], FORMAT_VERSION)
            return [(self._prefix + name, checksum) for name, checksum in record["files"].items()]
        except (tarfile.TarError, ValueError, KeyError, TypeError):
            raise UserError(f"{pack} is damaged. Remove it, and run this again.") from None

    def _in_heaps(self) -> Iterator[tuple[File, Span]]:
        for rows in self._work.glob("*.rows"):
            heap = LargeFile.at(str(rows.with_suffix(".heap")))
            for line in rows.read_text().split("\n")[:-1]:  # a kill may have cut the last
                for name, checksum, offset, size in json.loads(line):
                    if offset + size <= heap.size:
                        yield (name, checksum), Span(heap, offset, size, size)


def _is_ours(pack: Path) -> bool:
    with pack.open("rb") as file:
        return file.read(len(PACK_RECORD) + 1) == PACK_RECORD.encode() + b"\0"


def _groups(files: list[File], places: Mapping[File, Span]) -> Iterator[list[File]]:
    group, size = list[File](), 0
    for file in files:
        group.append(file)
        if (size := size + places[file].size) >= PACK_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group
