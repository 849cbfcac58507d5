"""Train the reader and the line finder that htr/trained/ ships, from public French manuscripts.

Clone the repositories of `SETS` into one folder. Every part continues where it was stopped.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import os
import random
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from common.config import parse_flags
from common.errors import require
from common.files import write_text
from common.logs import log
from common.script import run_script
from htr.formats.origins import find_origins
from htr.formats.samples import Sample, open_samples

from .scripts import run


class Set(NamedTuple):
    repository: str
    commit: str
    most: int = 10**6
    """Lines from one of its folders, so that no hand outweighs the others."""
    times: int = 1
    """How often an epoch takes each line."""
    images: str | None = None

    @property
    def name(self) -> str:
        return self.repository.rpartition("/")[2]


SETS = (
    Set("HTR-United/CREMMA-MSS-18", "e4a8914", times=2),
    Set("HTR-United/CREMMA-AN-TestamentDePoilus", "6d66f24", times=4),
    Set("HTR-United/timeuscorpus", "df8ee63", most=2000),
    Set("HTR-United/lectaurep-bronod", "1b4ac12", most=1000),
    Set("HTR-United/lectaurep-mariages-et-divorces", "6c4edfb", times=2),
    Set("FoNDUE-HTR/FONDUE-FR-MSS-18", "e07c45a", most=600),
    Set("HTRomance-Project/modern-roman-languages", "4d14c1c", most=250),
    Set("alix-tz/peraire-ground-truth", "61b321e", most=1200),
    Set("banq-dcn/Copiste-d-un-jour", "a3636d2", images="jpg"),
    # These writers are held out, for tuning.
    Set("HTR-United/CREMMA-MSS-20", "f737d0c", times=0),
    Set("alix-tz/dataset-celestine-doniau-danest", "645616d", times=0),
    Set("PSL-Chartes-HTR-Students/TNAH-2021-Projet-Correspondance-Berlioz", "45a01c3", times=0),
)
HELD_OUT = ("journal-mme-de-genlis", "candide-ou-l-optismime-par-voltaire")
BRONOD_TEST = ("0006", "0026", "0046", "0066", "0086")
"""The pages that quick.py's figure is measured on."""
RAREST = 20
"""A line with a character that occurs less often is left out."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """Train the shipped French reader and the line finder."""

    data: Path
    """The folder of the clones."""
    out: Path = Path("runs/htr_french")
    """The folder for the lines, the runs and the two files."""
    parts: tuple[Literal["lines", "reader", "finder", "ship"], ...] = (
        "lines",
        "reader",
        "finder",
        "ship",
    )
    """What to do."""


def role_of(one: Set, page: str) -> str | None:
    if one.name == "lectaurep-bronod" and page.endswith(BRONOD_TEST):
        return None
    return "train" if one.times and not any(name in page for name in HELD_OUT) else "val"


def cut_lines(options: Options) -> None:
    lists: dict[str, list[Sample]] = {"train": [], "val": []}
    for one in SETS:
        clone, out = options.data / one.name, options.out / "lines" / one.name
        require(clone.is_dir(), f"Clone github.com/{one.repository} at {one.commit} as {clone}.")
        images = ["--image-root", clone / one.images] if one.images else []
        run(
            "htr/prepare.py",
            "--data",
            clone,
            *images,
            "--out",
            out,
            "--max-height",
            32,
            "--skip-unreadable",
        )
        samples = open_samples(out)
        pairs = list(zip(samples, find_origins([s.image for s in samples], out), strict=True))
        random.Random(0).shuffle(pairs)
        taken = Counter[str]()
        for sample, (page, folder) in pairs:
            if (role := role_of(one, page)) and taken[folder] < (
                one.most if role == "train" else 120
            ):
                taken[folder] += 1
                lists[role] += [sample] * (one.times if role == "train" else 1)
        log.info(f"{one.name}: {taken.total():,} of {len(samples):,} lines.")
    counts = Counter("".join(sample.text for sample in set(lists["train"])))
    lists["train"] = [s for s in lists["train"] if min(map(counts.__getitem__, s.text)) >= RAREST]
    for role, samples in lists.items():
        names = sorted(os.path.relpath(sample.image, options.out) for sample in samples)
        write_text(options.out / f"{role}.txt", "".join(f"{name}\n" for name in names))
        log.info(f"{role}.txt lists {len(set(names)):,} lines, {len(names):,} with repeats.")


def main(options: Options) -> None:
    for part in options.parts:
        {"lines": cut_lines}[part](options)


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
