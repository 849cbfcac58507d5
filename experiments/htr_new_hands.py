"""How well do the shipped reader and finder do on new writers, and what do five pages gain?

Time: 70 minutes in float32, with up to 16 GB of memory.
Data: a clone of https://github.com/HTR-United/CREMMA-MSS-19, at d8f466d.

Tesseract (with its French data) and kraken's segmenter are compared, if they are installed.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import importlib.util
import shutil
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Literal

import numpy as np
from PIL import Image

from common.cluster import cores_per_rank
from common.config import parse_flags
from common.formats.images import read_image
from common.options import PrecisionName
from common.script import run_script
from htr.finder.dataset import open_pages
from htr.finder.finding import load_finder
from htr.finder.metrics import count_matches, score_matches
from htr.formats.cropping import Source
from htr.formats.samples import open_samples
from htr.formats.transcripts import clean
from htr.metrics import score_texts

from .downloads import copy_pages, pages_by_writer
from .scripts import evaluate, print_table, run

Find = Callable[[np.ndarray], list[np.ndarray]]
Writers = dict[str, list[Source]]
TAUGHT = 5
ONE_HAND = ("louise-michel", "boudreau-tessier", "sand-fadette", "rviven")
"""The folders with more pages than that, but for two that collect many people's writing."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """Score the shipped weights, and fine-tune on five pages of each of four hands."""

    data: Path
    """A clone of HTR-United/CREMMA-MSS-19."""
    out: Path = Path("runs/htr_new_hands")
    """The folder for the pages, the runs and the results. The same command continues it."""
    parts: tuple[Literal["reader", "finder", "adapt"], ...] = ("reader", "finder", "adapt")
    """What to measure."""
    model: Path = Path("latin")
    """The reader."""
    precision: PrecisionName = "auto"
    """Of the fine-tuning."""


def tesseract_cer(scans: Path) -> float:
    samples = open_samples(scans)
    commands = (["tesseract", str(one.image), "-", "-l", "fra"] for one in samples)
    texts = [subprocess.run(each, capture_output=True, check=True).stdout for each in commands]
    return score_texts([one.text for one in samples], [clean(t.decode()) for t in texts])["cer"]


def score_reader(options: Options, writers: Writers) -> None:
    pages = [page for own in writers.values() for page in own]
    scans, table = copy_pages(pages, options.out / "scans", with_xml=False), {}
    for name, data in (("on marked lines", options.data), ("on bare scans", scans)):
        found = evaluate("htr", options.model, data)
        each = [cer for key, cer in found.items() if key.startswith("cer_of_folder")]
        table[name] = [{"all": found["cer"], "best folder": min(each), "worst folder": max(each)}]
    print_table("CER", table, options.out / "reader.json")


def load_kraken() -> Find:
    """Its default model. The time includes the outlines, which it always draws."""
    from kraken.configs import SegmentationInferenceConfig
    from kraken.tasks import SegmentationTaskModel

    model, settings = SegmentationTaskModel.load_model(), SegmentationInferenceConfig()

    def find(scan: np.ndarray) -> list[np.ndarray]:
        lines = model.predict(Image.fromarray(scan), settings).lines
        return [np.array(line.baseline, float) for line in lines]

    return find


def score_finders(options: Options, writers: Writers) -> None:
    firsts = copy_pages([own[0] for own in writers.values()], options.out / "firsts", with_xml=True)
    pages, table = open_pages(firsts, None, False), {}
    finders: dict[str, Find] = {"finder": load_finder("finder")}
    finders |= {"kraken": load_kraken()} if importlib.util.find_spec("kraken") else {}
    for name, find in finders.items():
        counts, seconds = [], 0.0
        for page in pages:
            scan, start = read_image(page.image), time.process_time()
            found = find(scan)
            seconds += time.process_time() - start
            counts.append(count_matches(found, page.baselines, len(scan)))
        scores = {key: score_matches(counts)[key] for key in ("found", "false")}
        table[name] = [scores | {"seconds a page": seconds / len(pages)}]
    print_table("lines", table, options.out / "finder.json")


def adapt(options: Options, writers: Writers) -> None:
    """A writer's first pages teach, as texts alone or with marked lines. The rest are read bare."""

    def tuned(recipe: str, data: Path) -> Path:
        out = data.with_name(recipe)
        flags = ["--init", options.model, "--data", data, "--out", out]
        flags += ["--precision", options.precision]
        run("htr/train.py", "--cfg", recipe, *flags, threads=cores_per_rank())
        return out / "checkpoints/last.pt"

    table = {}
    for name in (name for name in writers if name.endswith(ONE_HAND)):
        out, taught = options.out / name, writers[name][:TAUGHT]
        test = copy_pages(writers[name][TAUGHT:], out / "test", with_xml=False)
        export = copy_pages(taught, out / "export", with_xml=True)
        run("htr/prepare.py", "--data", export, "--out", out / "lines", "--max-height", 64)
        models = {
            "before": options.model,
            "from page texts": tuned("finetune_pages", copy_pages(taught, out / "texts", False)),
            "from marked lines": tuned("finetune", out / "lines"),
        }
        cers = {kind: evaluate("htr", model, test)["cer"] for kind, model in models.items()}
        cers |= {"Tesseract": tesseract_cer(test)} if shutil.which("tesseract") else {}
        table[name] = [{"pages read": len(writers[name]) - TAUGHT, **cers}]
    table["mean of the four"] = [{k: fmean(row[k] for (row,) in table.values()) for k in cers}]
    print_table("CER", table, options.out / "adapt.json")


def main(options: Options) -> None:
    writers = pages_by_writer(options.data)
    for part in options.parts:
        {"reader": score_reader, "finder": score_finders, "adapt": adapt}[part](options, writers)


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
