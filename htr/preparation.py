"""Writing prepared samples, each an image with its transcript beside it, restartably."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from common.distributed import gather_objects, is_main
from common.errors import UserError, name_some
from common.files import atomic_write, write_text
from common.images import write_image
from common.logs import log

from .canvas import resize
from .cropping import Piece


@dataclass
class SampleWriter:
    out: Path
    max_height: int | None
    written: int = 0
    kept: int = 0
    skipped: list[str] = field(default_factory=list)

    def keeps(self, name: str) -> bool:
        """Whether a sample is there already. Its transcript may have been corrected since."""
        exists = all((self.out / f"{name}{suffix}").exists() for suffix in (".png", ".txt"))
        self.kept += exists
        return exists

    def write(self, piece: Piece) -> None:
        name, pixels, text = piece
        height, width = pixels.shape[:2]
        if self.max_height and height > self.max_height:
            width = max(1, round(width * self.max_height / height))
            pixels = resize(pixels, self.max_height, width)
        if not (transcript := self.out / f"{name}.txt").exists():
            with atomic_write(transcript, sync=False) as file:
                file.write(f"{text}\n".encode())
        write_image(self.out / f"{name}.png", pixels)
        self.written += 1

    def finish(self, skipped_by_all: Sequence[str] = ()) -> None:
        """Sum up, and list what gave no sample. Every rank must call it."""
        writers = gather_objects(self)
        written, kept = sum(each.written for each in writers), sum(each.kept for each in writers)
        skipped = [*skipped_by_all, *(why for each in writers for why in each.skipped)]
        listing = self.out / "skipped.log"  # a .txt could be taken for a transcript
        if is_main():
            write_text(listing, "".join(f"{why}\n" for why in skipped))
        if not written + kept:
            raise UserError(f"Nothing gave a sample. {skipped[0]} {listing} names the rest.")
        log.info(f"{written + kept:,} samples are in {self.out}; {kept:,} were already.")
        if skipped:
            shown = name_some([why.rstrip(".") for why in skipped], 10)
            log.warning(f"Skipped {len(skipped):,}, as {listing} lists: {shown}.")
