"""Train the reader and the line finder that htr/trained/ ships, from public French manuscripts.

Time: three hours, in bf16.
Data: a folder with clones of the repositories in `SETS`, which htr/trained/README.md lists too.

Every part continues where it was stopped. htr_new_hands.py scores the shipped files.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import os
import random
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from common.config import parse_flags
from common.errors import require
from common.files import write_text
from common.logs import log
from common.script import run_script
from common.scripts.export import Exportable, write_export
from common.weights import open_weights
from htr.export import exportable
from htr.finder.finding import load_finder
from htr.formats.cropping import find_xml_files, match_images
from htr.formats.samples import Sample, find_origins, open_samples
from htr.options import FinderConfig
from htr.weights import load_trained

from .downloads import BRONOD_TEST
from .scripts import ROOT, run


class Set(NamedTuple):
    repository: str
    commit: str
    most: int = 10**6
    """Lines from one of its folders, so that no hand outweighs the others."""
    times: int = 1
    """How often an epoch takes each line."""
    images: str | None = None
    pages: int = 40
    """For the line finder."""

    @property
    def name(self) -> str:
        return self.repository.rpartition("/")[2]


SETS = (
    Set("HTR-United/CREMMA-MSS-18", "e4a8914", times=2, pages=130),
    Set("HTR-United/CREMMA-AN-TestamentDePoilus", "6d66f24", times=4, pages=150),
    Set("HTR-United/timeuscorpus", "df8ee63", most=2000, pages=70),
    Set("HTR-United/lectaurep-bronod", "1b4ac12", most=1000, pages=20),
    Set("HTR-United/lectaurep-mariages-et-divorces", "6c4edfb", times=2),
    Set("FoNDUE-HTR/FONDUE-FR-MSS-18", "e07c45a", most=600),
    Set("HTRomance-Project/modern-roman-languages", "4d14c1c", most=250, pages=200),
    Set("alix-tz/peraire-ground-truth", "61b321e", most=1200),
    Set("banq-dcn/Copiste-d-un-jour", "a3636d2", images="jpg"),
    # These writers are held out, for tuning.
    Set("HTR-United/CREMMA-MSS-20", "f737d0c", times=0),
    Set("alix-tz/dataset-celestine-doniau-danest", "645616d", times=0),
    Set("PSL-Chartes-HTR-Students/TNAH-2021-Projet-Correspondance-Berlioz", "45a01c3", times=0),
)
HELD_OUT = ("journal-mme-de-genlis", "candide-ou-l-optismime-par-voltaire")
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
    precision: Literal["fp32", "bf16"] = "bf16"
    """bf16 is twice as fast on a CPU that has it, and far slower on one that has not."""

    def flags(self, name: str) -> list[object]:
        return ["--precision", self.precision, "--workers", 0, "--out", self.out / name]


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


def train_reader(options: Options) -> None:
    data = ["--data", options.out / "train.txt", "--val-data", options.out / "val.txt"]
    run("htr/train.py", "--cfg", "french", *data, *options.flags("reader"))


def link_pages(options: Options) -> None:
    """Each page gets a folder of links, since the sets keep their scans in different places."""
    for one in SETS:
        clone = options.data / one.name
        images = clone / one.images if one.images else None
        sources = match_images(find_xml_files(clone, None), images, True).sources
        random.Random(0).shuffle(sources)
        taken = Counter[str | None]()
        for xml_file, image, name in sources:
            role = role_of(one, str(xml_file.with_suffix("")))
            if role and taken[role] < (one.pages if role == "train" else 12):
                taken[role] += 1
                folder = options.out / "pages" / role / one.name / name
                folder.mkdir(parents=True, exist_ok=True)
                for file in (xml_file, image):
                    (link := folder / f"{name}{file.suffix}").unlink(missing_ok=True)
                    link.symlink_to(file.resolve())


def train_finder(options: Options) -> None:
    link_pages(options)
    data = ["--data", options.out / "pages/train", "--val-data", options.out / "pages/val"]
    flags = [*data, "--skip-unreadable", "--validate-every", 3500]
    first = ["--init", "None", "--steps", 7000, "--lr", 0.006, "--short-weight", 1]
    run("htr/train_finder.py", *flags, *first, *options.flags("long_lines"))
    second = ["--init", options.out / "long_lines/checkpoints/last.pt", "--steps", 1800]
    run("htr/train_finder.py", *flags, *second, "--lr", 0.003, *options.flags("finder"))


def ship(options: Options) -> None:
    """Export both, without the paths of the machine that trained them."""
    finder_file, reader_file = (
        options.out / name / "checkpoints/last.pt" for name in ("finder", "reader")
    )
    pathless: dict[str, Any] = {
        "cfg": None,
        "data": None,
        "val_data": (),
        "out": None,
        "init": None,
    }
    trained = load_trained(reader_file)
    reader = exportable(trained._replace(cfg=replace(trained.cfg, **pathless)))
    write_export(reader, options.out / "french.safetensors")
    cfg = open_weights(finder_file, FinderConfig.TASK).options(FinderConfig, None)
    assert cfg
    finder = Exportable(
        model=load_finder(finder_file).model,
        cfg=replace(cfg, **pathless),
        shape=(1, 64, 64),
        mean=[0.0],
        std=[1.0],
        preprocessing={"rule": "ink_of in htr/finder/model.py"},
        output="logits",
    )
    write_export(finder, options.out / "finder.safetensors")
    log.info(f"To ship them, copy both into {ROOT / 'htr/trained'}.")


def main(options: Options) -> None:
    work = {"lines": cut_lines, "reader": train_reader, "finder": train_finder, "ship": ship}
    for part in options.parts:
        work[part](options)


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
