"""Find what is wrong in a set of people, and write the set without it."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from common.cluster import launched_rank
from common.config import parse_flags
from common.distributed import is_main, object_from_main, process_group
from common.doubts import doubt
from common.errors import require
from common.files import atomic_write
from common.formats.cached import load_arrays
from common.formats.folders import stamp_of_files
from common.formats.prepared import refuse_out_in_data
from common.inference import Inference
from common.logs import log
from common.metrics import name_sets
from common.options import Share, has_list, unless
from common.results import require_replaceable
from common.script import run_script
from common.scripts.outputs import Output, publish

from .cleaning.centres import Parts
from .cleaning.review import RESULTS, review
from .formats.faces import FaceFiles, Faces, SomeFaces
from .formats.people import People, open_faces, open_people
from .inference.options import EmbeddingOptions
from .metrics import Embedder
from .weights import load_trained


@dataclass(frozen=True, kw_only=True)
class Options(EmbeddingOptions):
    """Rank misfit images, people under two names, and people whom a test set shares.

    Use a model that was not trained on --data. Under torchrun the ranks share the embedding.
    """

    OUTPUTS: ClassVar[dict[str, Output]] = {"json": "file", "out": "folder"}

    data: Path
    """Aligned faces: a folder for each person, a list of `path label` lines, or train.rec."""
    out: Path
    """The folder for the suspects and the clean set. The same command reuses its embeddings."""
    test_data: tuple[Path, ...] = ()
    """Sets whose people must not be trained on: in those formats, or .bin files."""
    image_root: Path | None = None
    """The folder that the paths in a list start from. By default the list's own."""
    min_fit: Share = 0.26
    """An image is removed below this cosine to its person's centre, or if another's is nearer."""
    same_person: Share = 0.7
    """Two people are one from this cosine of their centres on."""

    def unused(self) -> dict[str, str]:
        return unless(has_list(self.data, *self.test_data), "a list as --data", "image_root")


_PART = 16_384
_SAVED, _SAVED_VERSION = ".embeddings", 1


def clean(options: Options) -> None:
    with process_group(options.device) as device:
        refuse_out_in_data(options.out, options.data)
        require(
            (options.out / _SAVED).is_dir() or not any(options.out.glob("[!.]*")),
            f"--out {options.out} holds files that clean.py did not make. Name a new folder.",
        )
        require(
            not options.data.resolve().is_relative_to(options.out.resolve()),
            f"--data {options.data} lies in --out, and would be replaced. Name a new folder.",
        )
        require_replaceable(options.out / name for name in RESULTS)
        trained = load_trained(options.checkpoint, options.cfg, options.colors, options.input_range)
        if trained.cfg.data and trained.cfg.data.resolve() == options.data.resolve():
            doubt("This model has learnt these labels, so it hides the wrong ones. Use another.")
        people = open_people(options.data, options.image_root)
        require(len(people.names) >= 2, f"{options.data} holds one person. Give two or more.")
        people.faces.check_aligned()
        tests = {
            n: _open_test(p, options.image_root) for n, p in name_sets(options.test_data).items()
        }
        embed = options.embedder(trained, Inference.of(options, device))
        parts = _embed_in_parts(people.faces, embed, options.out / _SAVED)
        embedded = {name: (test, _directions(test.faces, embed)) for name, test in tests.items()}
    if launched_rank() == 0:
        counts = review(people, parts, embedded, options.out, options.min_fit, options.same_person)
        publish({"data": counts}, options.json)


def _open_test(path: Path, image_root: Path | None) -> People:
    if path.suffix.lower() != ".bin":
        return open_people(path, image_root)
    faces = open_faces(path)  # it has no names, so each image stands for a person
    return People(faces, np.arange(len(faces)), [f"image {n}" for n in range(len(faces))])


def _directions(faces: Faces, embed: Embedder) -> Tensor:
    return torch.from_numpy(embed(faces).directions()).to(embed.inference.device)


def _embed_in_parts(faces: Faces, embed: Embedder, folder: Path) -> Parts:
    """The parts stay on disk, for as long as their images and the model do not change."""
    model, paths = embed.identity(), []
    for start in range(0, len(faces), _PART):
        some = SomeFaces(faces, np.arange(start, min(start + _PART, len(faces))))
        paths.append(path := folder / f"{start // _PART:05d}.npz")
        stamp, is_done = "", False
        if is_main():
            files = (
                map(some.name, range(len(some))) if isinstance(faces, FaceFiles) else faces.files()
            )
            stamp = stamp_of_files(files, f"{model} {start} {len(some)}")
            if saved := load_arrays(path, key=stamp, format_version=_SAVED_VERSION):
                is_done = embed.inference.skip_unreadable or bool(saved["directions"].any(1).all())
        if not object_from_main(is_done):
            log.info(f"Embedding images {start + 1:,} to {start + len(some):,} of {len(faces):,}.")
            directions = _directions(some, embed).half().cpu().numpy()
            if is_main():
                with atomic_write(path) as file:
                    np.savez(file, key=stamp, format_version=_SAVED_VERSION, directions=directions)

    def parts() -> Iterator[Tensor]:
        for path in paths:
            with np.load(path) as saved:
                yield torch.from_numpy(saved["directions"]).to(embed.inference.device).float()

    return parts


if __name__ == "__main__":
    run_script(lambda: clean(parse_flags(Options)))
