"""How well are pages read that are not French, not upright, or not in one column?

Time: 10 minutes.
Data: a folder of sets, each a folder of scans with their PAGE or ALTO files

Ours are these, of the repositories that htr/trained/README.md lists for testing:
  english_hand     Lettre253, and SC0033B_s4_b01_f14_i083 and i084
  french_table     DAFANCH96_048MIC07644_L-1, 07661_L-0 and 07677_L-1
  german_kurrent   P1120123, P1120129 and P1120149, saved again at JPEG quality 80
  german_typed     EHRI-BF-19380111_DE_01, and EHRI-ET-WL16560158_05 and 18
  italian_spread   f10-np, f12-np and f14-np
  spanish_columns  btv1b8452204d-f18, f19 and f20

Tesseract (with its German data) reads german_typed, and TrOCR the lines of english_hand, if it and
transformers are installed.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import importlib.util
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import correlation
from typing import Any, Literal

import numpy as np

from common.config import parse_flags
from common.formats.folders import is_folder, require_folder
from common.formats.images import read_image, write_image
from common.script import run_script
from htr.formats.cropping import Source, cut_pieces, find_xml_files, match_images
from htr.formats.rendering import verso_of
from htr.formats.scans import read_document
from htr.formats.transcripts import clean
from htr.metrics import error_rate_of
from htr.predict import load_predictor

from .scripts import evaluate, print_table

Sets = dict[str, list[Source]]
_TROCR = "microsoft/trocr-base-handwritten"


@dataclass(frozen=True, kw_only=True)
class Options:
    """Score readers on an archive's pages: marked, bare, turned, negative and from behind."""

    data: Path
    """The folder of the sets."""
    out: Path = Path("runs/htr_archive")
    """The folder for the results."""
    models: tuple[str, ...] = ("french", "latin")
    """The readers. The last is also given the turned pages, and compared with the peers."""
    parts: tuple[Literal["marked", "bare", "poses", "peers"], ...] = (
        "marked",
        "bare",
        "poses",
        "peers",
    )
    """What to measure."""


def text_of(page: Source) -> str:
    document = read_document(page.xml_file)
    assert document
    return clean(" ".join(line.text for line in document.lines))


def score_sets(options: Options, sets: Sets, part: str) -> None:
    flags = ["--find-lines", "always"] if part == "bare" else []
    table = {
        model: [{name: evaluate("htr", model, options.data / name, *flags)["cer"] for name in sets}]
        for model in options.models
    }
    print_table(f"CER, {part}", table, options.out / f"{part}.json")


def score_poses(options: Options, sets: Sets) -> None:
    read, table = load_predictor(options.models[-1]), {}
    for page in (page for pages in sets.values() for page in pages):
        scan, truth = read_image(page.image, "L"), text_of(page)
        views = {f"{90 * n}°": np.rot90(scan, n) for n in range(4)} | {"negative": ~scan}
        rows = {name: read(np.ascontiguousarray(view)) for name, view in views.items()}
        cers = {name: error_rate_of([(truth, clean(row["text"]))]) for name, row in rows.items()}
        behind = {"characters on its verso": len(read(verso_of(scan))["text"])}
        table[page.name] = [{"confidence": rows["0°"]["confidence"]} | cers | behind]
    print_table("CER", table, options.out / "poses.json")
    pairs = [(row["confidence"], row["0°"]) for (row,) in table.values()]
    print(
        f"\nConfidence and CER have a correlation of {correlation(*zip(*pairs, strict=True)):.2f}"
    )


def load_trocr() -> Callable[[Path], str]:
    from transformers import TrOCRProcessor, VisionEncoderDecoderModel

    processor = TrOCRProcessor.from_pretrained(_TROCR)
    model = VisionEncoderDecoderModel.from_pretrained(_TROCR, use_kernels=False)

    def read(line: Path) -> str:
        pixels = processor(read_image(line), return_tensors="pt").pixel_values
        tokens = model.generate(pixels, max_new_tokens=64)
        return processor.batch_decode(tokens, skip_special_tokens=True)[0]

    return read


def tesseract(scan: Path) -> str:
    command = ["tesseract", str(scan), "-", "-l", "deu"]
    return subprocess.run(command, capture_output=True, check=True, encoding="utf-8").stdout


def timed(read: Callable[[Path], str], samples: Sequence[tuple[Path, str]]) -> list[dict[str, Any]]:
    start = time.perf_counter()
    pairs = [(truth, clean(read(image))) for image, truth in samples]
    return [{"CER": error_rate_of(pairs), "seconds": time.perf_counter() - start}]


def score_peers(options: Options, sets: Sets) -> None:
    predictor, lines = load_predictor(options.models[-1]), []
    for page in sets["english_hand"]:
        for name, pixels, text in cut_pieces(page, "lines", "L", [], "even"):
            write_image(image := options.out / f"lines/{name}.png", pixels)
            lines.append((image, clean(text)))
    typed = [(page.image, text_of(page)) for page in sets["german_typed"]]
    table = {
        f"ours, {len(samples)} {what}": timed(lambda image: predictor(image)["text"], samples)
        for what, samples in (("English lines", lines), ("typed scans", typed))
    }
    if importlib.util.find_spec("transformers"):
        table["TrOCR-base, the English lines"] = timed(load_trocr(), lines)
    if shutil.which("tesseract"):
        table["Tesseract, the typed scans"] = timed(tesseract, typed)
    print_table("reader", table, options.out / "peers.json")


def main(options: Options) -> None:
    require_folder(options.data)
    folders = filter(is_folder, sorted(options.data.iterdir()))
    sets = {f.name: match_images(find_xml_files(f, None), None, False).sources for f in folders}
    for part in options.parts:
        if part in ("marked", "bare"):
            score_sets(options, sets, part)
        else:
            {"poses": score_poses, "peers": score_peers}[part](options, sets)


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
