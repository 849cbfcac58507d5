"""The time and memory of cleaning a set, once it is embedded. It needs Linux."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import resource
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from common.config import parse_flags
from common.errors import require
from common.formats.images import write_image
from common.script import run_script
from face import clean
from face.cleaning.review import review
from face.formats.faces import FaceFiles
from face.formats.people import People

_PART = 16_384


@dataclass(frozen=True, kw_only=True)
class Options:
    """Clean random embeddings of 512 values, of which one in a hundred has a wrong label."""

    images: int = 100_000
    people: int = 10_000


def main(options: Options) -> None:
    true = np.arange(options.images) % options.people
    labels, wrong = true.astype(np.int32), np.arange(0, options.images, 101)
    labels[wrong] = (true[wrong] + 1) % options.people
    centres = torch.randn(options.people, 512)
    with tempfile.TemporaryDirectory() as scratch:
        out, starts = Path(scratch), range(0, options.images, _PART)
        for start in starts:
            part = centres[true[start : start + _PART]]
            np.save(out / f"{start}.npy", F.normalize(part + torch.randn_like(part)).half().numpy())
        write_image(out / "face.png", np.zeros((112, 112, 3), np.uint8))
        faces = FaceFiles(out, ["face.png"] * options.images)

        def parts() -> Iterator[torch.Tensor]:
            return (torch.from_numpy(np.load(out / f"{start}.npy")).float() for start in starts)

        began = time.perf_counter()
        people = People(faces, labels, list(map(str, range(options.people))))
        counts = review(people, parts, {}, out, clean.Options.min_fit, clean.Options.same_person)
        seconds = time.perf_counter() - began
    require(counts["misfit_images"] == len(wrong), f"{len(wrong)} were planted: {counts}.")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    print(f"{options.images:,} embeddings: {seconds:.0f} s, and {peak:,.0f} MB with torch itself.")


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
