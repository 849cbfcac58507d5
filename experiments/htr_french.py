"""Train the shipped reader `french`, and the finder's first version, on French manuscripts.

Time: three hours, in bf16.
Data: a folder with clones of the repositories in `SETS`, which htr/trained/README.md lists too.

Every part continues where it was stopped. htr_new_hands.py scores the shipped files.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from common.config import parse_flags
from common.files import write_text
from common.logs import log
from common.script import run_script
from htr.formats.samples import Sample

from .downloads import BRONOD_TEST
from .htr_sources import Set, chosen_lines, export_finder, link_pages
from .scripts import run

_TUNING = ("journal-mme-de-genlis", "candide-ou-l-optismime-par-voltaire")
SETS = (
    Set("HTR-United/CREMMA-MSS-18", "e4a8914", times=2, pages=130, tuning=_TUNING),
    Set("HTR-United/CREMMA-AN-TestamentDePoilus", "6d66f24", times=4, pages=150),
    Set("HTR-United/timeuscorpus", "df8ee63", most=2000, pages=70),
    Set("HTR-United/lectaurep-bronod", "1b4ac12", most=1000, pages=20, tested=BRONOD_TEST),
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


def cut_lines(options: Options) -> None:
    lists: dict[str, list[Sample]] = {"train": [], "val": []}
    for one in SETS:
        for role, sample in chosen_lines(one, options.data, options.out):
            lists[role].append(sample)
    counts = Counter("".join(sample.text for sample in set(lists["train"])))
    lists["train"] = [s for s in lists["train"] if min(map(counts.__getitem__, s.text)) >= RAREST]
    for role, samples in lists.items():
        names = sorted(os.path.relpath(sample.image, options.out) for sample in samples)
        write_text(options.out / f"{role}.txt", "".join(f"{name}\n" for name in names))
        log.info(f"{role}.txt lists {len(set(names)):,} lines, {len(names):,} with repeats.")


def train_reader(options: Options) -> None:
    data = ["--data", options.out / "train.txt", "--val-data", options.out / "val.txt"]
    run("htr/train.py", "--cfg", "french", *data, *options.flags("reader"))


def train_finder(options: Options) -> None:
    link_pages(SETS, options.data, options.out)
    data = ["--data", options.out / "pages/train", "--val-data", options.out / "pages/val"]
    flags = [*data, "--skip-unreadable", "--validate-every", 3500]
    first = ["--init", "None", "--steps", 7000, "--lr", 0.006, "--short-weight", 1]
    run("htr/train_finder.py", *flags, *first, *options.flags("long_lines"))
    second = ["--init", options.out / "long_lines/checkpoints/last.pt", "--steps", 1800]
    run("htr/train_finder.py", *flags, *second, "--lr", 0.003, *options.flags("finder"))


def ship(options: Options) -> None:
    last, out = "checkpoints/last.pt", options.out
    run("htr/export.py", "--checkpoint", out / "reader" / last, "--out", out / "french.safetensors")
    export_finder(out / "finder" / last, out / "finder.safetensors")


def main(options: Options) -> None:
    work = {"lines": cut_lines, "reader": train_reader, "finder": train_finder, "ship": ship}
    for part in options.parts:
        work[part](options)


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
