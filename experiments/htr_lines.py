"""The line finder beside kraken's segmenter, if that is installed: lines found, and seconds."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import importlib.util
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from common.config import parse_flags
from common.formats.images import read_image
from common.script import run_script
from common.scripts.outputs import format_table
from htr.finder.dataset import open_pages
from htr.finder.finding import load_finder
from htr.finder.metrics import count_matches, score_matches

Find = Callable[[np.ndarray], list[np.ndarray]]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Score line finders on pages with marked baselines."""

    data: Path
    """A folder of scans with PAGE or ALTO files."""
    finder: Path = Path("finder")
    """A checkpoint of train_finder.py. By default the shipped one."""


def load_kraken() -> Find:
    """Its default model. The time includes the outlines, which it always draws."""
    from kraken.configs import SegmentationInferenceConfig
    from kraken.tasks import SegmentationTaskModel

    model, settings = SegmentationTaskModel.load_model(), SegmentationInferenceConfig()

    def find(scan: np.ndarray) -> list[np.ndarray]:
        lines = model.predict(Image.fromarray(scan), settings).lines
        return [np.array(line.baseline, float) for line in lines]

    return find


def main(options: Options) -> None:
    pages, results = open_pages(options.data, None, False), {}
    finders: dict[str, Find] = {"ours": load_finder(options.finder)}
    finders |= {"kraken": load_kraken()} if importlib.util.find_spec("kraken") else {}
    for name, find in finders.items():
        counts, seconds = [], 0.0
        for page in pages:
            scan, start = read_image(page.image), time.process_time()
            found = find(scan)
            seconds += time.process_time() - start
            counts.append(count_matches(found, page.baselines, len(scan)))
        results[name] = score_matches(counts) | {"CPU seconds a page": seconds / len(pages)}
    print(format_table(results))


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
