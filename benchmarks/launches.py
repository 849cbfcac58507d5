"""Count what a step of each paper's recipe asks of a GPU: `python benchmarks/launches.py`.

It needs no GPU. The real train.py and the plain loop both run on the tests' pretend one.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import argparse
import importlib
import logging
import re
import tempfile
from pathlib import Path

from common.logs import log
from experiments.scripts import ROOT
from tests.pretend_gpu.audit import Audit, audit, count_step

from .face_cases import CLASSES
from .face_training_cases import write_people
from .plain_loop import PlainSteps, Start

RECIPES = [
    *(("face", "ms1mv2_ir101", ranks) for ranks in (8, 64)),
    *(("relabel", "imagenet_resnet50", ranks) for ranks in (8, 64)),
    ("htr", "iam_pages", 8),
    ("deepfake", "ffpp_efficientnet_b4", 4),
    ("video_ssl", "ucf101", 64),
]
"""Each on its own number of ranks, and on 64 where its batch allows."""


def audit_recipe(task: str, recipe: str, ranks: int, scratch: Path) -> Audit:
    flags: list[object] = ["--no-pretrained", "--methods"] if task == "deepfake" else []
    if task == "face":  # a head of the real size
        flags = ["--data", write_people(scratch, 2_000_000 if "webface" in recipe else CLASSES)]
    return audit(task, ranks, scratch, "--cfg", recipe, *flags)


def compare(task: str, recipe: str, ranks: int, scratch: Path) -> tuple[Audit, float]:
    """Our step, and the plain loop's launches. Both leave DDP's own work out."""
    ours = audit_recipe(task, recipe, ranks, scratch)
    plain_loop = importlib.import_module(f"benchmarks.{task}_training_cases").plain_loop
    start = Start(ours.cfg, ours.device, ours.states, ours.batch, ours.cfg.precision)
    return ours, count_step(ranks, lambda: PlainSteps(plain_loop, start).take)["launches"]


def recipe_headers() -> list[tuple[str, str, int, float]]:
    """Each recipe that says what it holds: its task and name, the ranks, and the GB."""
    pattern = r"Its tensors hold ([\d.]+) GB on (?:each of )?(\d+|one) GPU"
    texts = {path: path.read_text() for path in sorted(ROOT.glob("*/configs/*.py"))}
    return [
        (path.parts[-3], path.stem, 1 if ranks == "one" else int(ranks), float(size))
        for path, text in texts.items()
        for size, ranks in re.findall(pattern, text)
    ]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    log.setLevel(logging.ERROR)
    columns = ("launches", "collectives", "collective MB", "gradient MB", "uploaded MB")
    print(f"{'':32}{'ranks':>6}{'plain':>8}{''.join(f'{c:>15}' for c in columns)}{'held GB':>9}")
    for task, recipe, ranks in RECIPES:
        with tempfile.TemporaryDirectory() as scratch:
            ours, plain = compare(task, recipe, ranks, Path(scratch))
        counts = "".join(f"{ours.counts[column]:15,.0f}" for column in columns)
        print(f"{task + ' ' + recipe:32}{ranks:6}{plain:8,}{counts}{ours.peak_bytes / 1e9:9.1f}")
        for cause, count in (ours.waits + ours.slow).items():
            print(f"    {count} × {cause}", flush=True)


if __name__ == "__main__":
    main()
