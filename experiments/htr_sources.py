"""Public collections of transcribed pages, and what each gives to the shipped weights."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from common.errors import require
from common.logs import log
from common.scripts.export import Exportable, write_export
from common.weights import open_weights
from htr.finder.finding import load_finder
from htr.formats.cropping import find_xml_files, match_images
from htr.formats.samples import Sample, find_origins, open_samples
from htr.options import FinderConfig

from .scripts import run

_LINES_TO_TUNE_ON, _PAGES_TO_TUNE_ON = 120, 12


class Set(NamedTuple):
    repository: str
    commit: str
    most: int = 10**6
    """Lines from one of its folders, so that no hand outweighs the others."""
    times: int = 1
    """How often an epoch takes each line. With 0, all of it is for tuning."""
    images: str | None = None
    pages: int = 40
    """For the line finder."""
    tested: tuple[str, ...] = ()
    """Pages with one of these in their path are for testing only."""
    tuning: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.repository.rpartition("/")[2]

    def role_of(self, page: str) -> str | None:
        if any(part in page for part in self.tested):
            return None
        return "train" if self.times and not any(part in page for part in self.tuning) else "val"

    def clone_in(self, data: Path) -> Path:
        clone = data / self.name
        require(clone.is_dir(), f"Clone github.com/{self.repository} at {self.commit} as {clone}.")
        return clone


def chosen_lines(one: Set, data: Path, out: Path) -> Iterator[tuple[str, Sample]]:
    """Cut its lines, and give each with its role, as often as an epoch takes it."""
    clone, out = one.clone_in(data), out / "lines" / one.name
    flags = ["--image-root", clone / one.images] if one.images else []
    flags += ["--max-height", "32", "--skip-unreadable", "--anyway"]  # we make our own splits
    run("htr/prepare.py", "--data", clone, "--out", out, *flags)
    samples = open_samples(out)
    pairs = list(zip(samples, find_origins([s.image for s in samples], out), strict=True))
    random.Random(0).shuffle(pairs)
    taken = Counter[str]()
    for sample, (page, folder) in pairs:
        role = one.role_of(page)
        if role and taken[folder] < (one.most if role == "train" else _LINES_TO_TUNE_ON):
            taken[folder] += 1
            yield from [(role, sample)] * (one.times if role == "train" else 1)
    log.info(f"{one.name}: {taken.total():,} of {len(samples):,} lines.")


def link_pages(sets: Sequence[Set], data: Path, out: Path) -> Path:
    """Each page gets a folder of links, since the sets keep their scans in different places."""
    for one in sets:
        clone = one.clone_in(data)
        images = clone / one.images if one.images else None
        sources = match_images(find_xml_files(clone, None), images, True).sources
        random.Random(0).shuffle(sources)
        taken = Counter[str | None]()
        for xml_file, image, name in sources:
            role = one.role_of(str(xml_file.relative_to(clone).with_suffix("")))
            if role and taken[role] < (one.pages if role == "train" else _PAGES_TO_TUNE_ON):
                taken[role] += 1
                folder = out / "pages" / role / one.name / name
                folder.mkdir(parents=True, exist_ok=True)
                for file in (xml_file, image):
                    (link := folder / f"{name}{file.suffix}").unlink(missing_ok=True)
                    link.symlink_to(file.resolve())
    return out / "pages"


def export_finder(checkpoint: Path, target: Path) -> None:
    cfg = open_weights(checkpoint, FinderConfig.TASK).options(FinderConfig, None)
    assert cfg
    finder = Exportable(
        model=load_finder(checkpoint).model,
        cfg=cfg,
        shape=(1, 64, 64),
        mean=[0.0],
        std=[1.0],
        preprocessing={"rule": "ink_of in htr/finder/model.py"},
        output="logits",
    )
    write_export(finder, target)
