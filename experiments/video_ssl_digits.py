"""Does pretraining help on real video? Lip reading of GRID's ten digits, with three seeds.

It compares RGB's retrieval after each kind of pretraining, and a classifier that has a tenth of
the labels with and without pretraining.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import json
from dataclasses import dataclass
from pathlib import Path

from common.config import parse_flags
from common.script import run_script

from .scripts import compare_over_seeds, run
from .video_ssl_claim import pretrain_and_retrieve

KINDS: dict[str, list[object]] = {
    "untrained": ["--mode", "rgb", "--max-steps", 0],
    "rgb": ["--mode", "rgb"],
    "independent": ["--mode", "independent"],
    "guided": ["--mode", "guided"],
}
# Both classifiers get these, and train their backbones at the full rate.
FINETUNING = (
    "--label-fraction 0.1 --optimizer adamw --lr 1e-3 --steps 300 --batch-size 16 --flip 0 "
    "--color-jitter 0 --grey 0 --cache-megabytes 100 --checkpoint-every 300"
)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Pretrain on the spoken digits in each mode, and fine-tune with a tenth of their labels."""

    data: Path
    """The clips, in train/DIGIT/ and test/DIGIT/."""
    out: Path = Path("runs/video_ssl_digits")
    """The folder for the prepared clips, the runs and the results. The same command continues."""
    seeds: int = 3
    """Runs of each kind."""


def main(options: Options) -> None:
    out, data = options.out, options.out / "prepared"
    run("video_ssl/prepare.py", "--data", options.data, "--out", data, "--short-side", 64)

    def recall(kind: str, seed: int) -> float:
        flags = ["--cfg", "grid_digits", "--seed", seed, *KINDS[kind]]
        return pretrain_and_retrieve(flags, data, out / f"{kind}{seed}")

    def top1(kind: str, seed: int) -> float:
        folder, pretrained = out / f"{kind}{seed}", out / f"guided{seed}/checkpoints/last.pt"
        start = ["--scratch", "grid_digits"] if kind == "scratch" else ["--init", pretrained]
        flags = [*FINETUNING.split(), "--backbone-lr-scale", 1, "--seed", seed, "--out", folder]
        run("video_ssl/finetune.py", *start, *flags, "--data", data)
        last = ["--checkpoint", folder / "checkpoints/last.pt", "--clips", 3, "--crops", 1]
        run("video_ssl/evaluate.py", *last, "--data", data, "--json", folder / "test.json")
        return json.loads((folder / "test.json").read_text())["top1"]

    compare_over_seeds("recall at 1", recall, KINDS, options.seeds, out / "retrieval.json")
    compare_over_seeds("top-1", top1, ["scratch", "pretrained"], options.seeds, out / "top1.json")


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
