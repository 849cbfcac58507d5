"""Real face swaps, from two sources: finetune.py beside linear classifiers, and its ablations.

Time: four hours in float32.
Data: SDFVD, from https://doi.org/10.17632/bcmkfgct2s.1, and crops of DFDC as --dfdc

DFDC's parts 0 to 39 train, 40 to 44 validate and 45 to 49 test, with one crop of each video.
The networks train through train.py, and their last checkpoints are scored. It needs scikit-learn.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import cv2
import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from common.cluster import cores_per_rank
from common.config import parse_flags
from common.encoders import EXAMPLE, build_encoder, describe
from common.files import atomic_write
from common.formats.images import open_image
from common.inference import Inference
from common.metrics import Roc
from common.script import run_script
from deepfake.dataset import EvaluationFrames
from deepfake.formats.selection import Selection
from deepfake.model import EncoderBackbone, build_normalize

from .downloads import sdfvd
from .scripts import print_table, run

FROZEN = ("--tune", "none", "--lr", 1e-3)
"""The ablations leave the encoder as it is, which halves their time."""
ABLATIONS: dict[str, list[object]] = {
    "frozen": [],
    "no texture step": ["--texture-window", 0],
    "no independence loss": ["--independence-weight", 0],
    "one attention map": ["--maps", 1],
    "no attention or textures": ["--network", "backbone"],
    "with AGDA": ["--augmented-weight", 1],
}
ENCODERS = {
    "DINOv2-small, block 5": (EXAMPLE, 168, 5),
    "CLIP ViT-B/32, block 7": ("timm/vit_base_patch32_clip_quickgelu_224.openai", 224, 7),
    "CLIP ViT-B/16, block 8": ("timm/vit_base_patch16_clip_quickgelu_224.openai", 144, 8),
}
TRAINED_ON = {"DFDC": ["DFDC"], "SDFVD": ["SDFVD"], "both": ["DFDC", "SDFVD"]}
FEW_STEPS = ("--steps", 60)
"""For SDFVD alone, whose 432 crops are then seen three times."""
GOING_ON = ("--steps", 240)
"""For both sets, from DFDC's model."""
Features = Callable[[torch.Tensor], np.ndarray]
Part = Literal["probes", "ours", "verdicts", "ablations"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Train on DFDC, on SDFVD and on both, and score each model on both."""

    data: Path
    """SDFVD, unpacked; or its crops in train/ and test/, each with real/ and fake/."""
    dfdc: Path
    """Crops in train/, val/ and test/, each with real/ and fake/. A fake of ann is ann_…."""
    out: Path = Path("runs/deepfake_swaps")
    """The folder for the runs and the results. The same command continues it."""
    parts: tuple[Part, ...] = ("probes", "ours", "verdicts", "ablations")
    """What to measure."""
    detector: Path | None = None
    """prepare.py's flag, for an offline machine."""


def framed_as_dfdc(crops: Path, out: Path) -> Path:
    """As tight and as compressed as our crops of DFDC, so that neither tells the sets apart."""
    for file in crops.rglob("*.jpg"):
        image = open_image(file)
        box = [share * image.width for share in (0.16, 0.19, 0.84, 0.87)]
        with atomic_write(out / file.relative_to(crops), sync=False) as copy:
            image.resize((224, 224), box=(box[0], box[1], box[2], box[3])).save(copy, "JPEG")
    return out


@dataclass(frozen=True)
class Bench:
    sets: dict[str, Path]
    out: Path

    def trained(self, name: str, *flags: object) -> Path:
        out = self.out / name.replace(" ", "_")
        if not (out / "done").exists():
            flags = ("--cfg", "finetune", "--validate-every", 10**9, *flags, "--out", out)
            run("deepfake/train.py", *flags, threads=cores_per_rank())
            (out / "done").touch()
        return out

    def on_dfdc(self, name: str = "DFDC", *flags: object) -> Path:
        return self.trained(
            name, "--data", self.sets["DFDC"], "--val-data", self.sets["DFDC"], *flags
        )

    def tested(self, model: Path, name: str) -> dict[str, float]:
        if not (saved := model / f"{name}.json").exists():
            flags = [
                "--checkpoint",
                model / "checkpoints/last.pt",
                "--data",
                self.sets[name] / "test",
            ]
            flags += ["--json", saved, "--csv", saved.with_suffix(".csv"), "--anyway"]
            run("deepfake/evaluate.py", *flags, threads=cores_per_rank())
        return json.loads(saved.read_bytes())


def band_energies(pixels: torch.Tensor) -> np.ndarray:
    """Of three bands of frequencies, in 7 × 7 cells."""

    def one(image: np.ndarray) -> np.ndarray:
        sharp = cv2.cvtColor(image, cv2.COLOR_RGB2YCrCb).astype("f4")
        levels = np.stack([sharp, *(cv2.GaussianBlur(sharp, (0, 0), s) for s in (1, 2, 4))])
        return np.square(np.diff(levels, axis=0)).reshape(3, 7, 32, 7, 32, 3).mean((2, 4)).ravel()

    return np.log(np.stack([one(image) for image in pixels.numpy()]) + 0.01)


def frozen_encoder(name: str, size: int, block: int) -> Features:
    own, stage = describe(name), f"blocks.{block}"
    encoder = EncoderBackbone(build_encoder(name, True, size), size, own.mean, own.std)
    encoder, normalize = encoder.cut_after(stage).eval(), build_normalize()

    def on_the_face(pixels: torch.Tensor) -> np.ndarray:
        (maps,) = encoder(normalize(pixels), [stage])
        edge = maps.shape[2] // 4
        return torch.cat(torch.std_mean(maps[..., edge:-edge, edge:-edge], (2, 3)), 1).numpy()

    return on_the_face


def probe(bench: Bench, features: Features, size: int) -> dict[str, float]:
    """Logistic regression, in which each set weighs the same."""

    def extract(name: str, split: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        videos = Selection().open_crops(bench.sets[name] / split)
        frames = EvaluationFrames(videos, size, 20, stride=None, centre_crop=False)
        rows = np.concatenate(Inference(torch.device("cpu"), 16, 0).map(features, frames).batches)
        return rows, np.array([e.is_fake for e in videos.entries]), frames.video_of_frame

    train, test = (
        {n: extract(n, split) for n in TRAINED_ON["both"]} for split in ("train", "test")
    )
    figures = {}
    for title, names in TRAINED_ON.items():
        rows, labels = zip(*((x, y[of]) for x, y, of in map(train.__getitem__, names)), strict=True)
        weights = np.concatenate([np.full(len(y), max(map(len, labels)) / len(y)) for y in labels])
        model = make_pipeline(StandardScaler(), LogisticRegression(C=0.003, max_iter=2000))
        model.fit(
            np.concatenate(rows), np.concatenate(labels), logisticregression__sample_weight=weights
        )
        for name, (x, is_fake, videos) in test.items():
            means = np.bincount(videos, model.predict_proba(x)[:, 1]) / np.bincount(videos)
            figures[f"{title} → {name}"] = Roc.of(means, is_fake).auc()
    return figures


def measure_probes(bench: Bench) -> None:
    table = {"band energies": [probe(bench, band_energies, 224)]}
    for title, (name, size, block) in ENCODERS.items():
        table[title] = [probe(bench, frozen_encoder(name, size, block), size)]
    print_table("video AUC", table, bench.out / "probes.json")


def measure_ours(bench: Bench) -> None:
    start = bench.on_dfdc() / "checkpoints/last.pt"
    both = ("--more-data", bench.sets["SDFVD"] / "train", "--init", start, *GOING_ON)
    models = {
        "DFDC": bench.on_dfdc(),
        "SDFVD": bench.trained("SDFVD", "--data", bench.sets["SDFVD"] / "train", *FEW_STEPS),
        "both": bench.on_dfdc("both", *both),
    }
    figures = {
        f"{title} → {name}": bench.tested(model, name)["video_auc"]
        for title, model in models.items()
        for name in TRAINED_ON["both"]
    }
    print_table("video AUC", {"finetune.py": [figures]}, bench.out / "ours.json")


def measure_verdicts(bench: Bench) -> None:
    """A verdict needs 19 real videos to validate on, which leaves SDFVD eight pairs to train on."""
    models, table = {"DFDC": bench.on_dfdc()}, {}
    for name in ("SDFVD", "reframed"):
        data = ["--data", bench.sets[name] / "train", "--val-fraction", 0.71]
        models[name] = bench.trained(f"{name} validated", *data, *FEW_STEPS)
    for title, model in models.items():
        for name in bench.sets if title == "DFDC" else (title, "DFDC"):
            found = bench.tested(model, name)
            shown = (key for key in found if key.startswith(("real_called", "fake_called")))
            table[f"{title} → {name}"] = [{key: found[key] for key in shown}]
    print_table("shares", table, bench.out / "verdicts.json")


def measure_ablations(bench: Bench) -> None:
    """The interval holds 95% of the differences when the test videos are drawn again."""

    def scores_of(model: Path) -> np.ndarray:
        bench.tested(model, "DFDC")
        return np.loadtxt(model / "DFDC.csv", delimiter=",", skiprows=1, usecols=(5, 3))

    def auc(rows: np.ndarray) -> float:
        return Roc.of(rows[:, 0], rows[:, 1] > 0).auc()

    ours, table = scores_of(bench.on_dfdc("frozen", *FROZEN)), {}
    draws = np.random.default_rng(0).integers(len(ours), size=(1000, len(ours)))
    for name, flags in ABLATIONS.items():
        own = scores_of(bench.on_dfdc(name, *FROZEN, *flags))
        low, high = np.quantile([auc(own[at]) - auc(ours[at]) for at in draws], [0.025, 0.975])
        table[name] = [{"AUC": auc(own), "gain from": float(low), "to": float(high)}]
    print_table("on DFDC", table, bench.out / "ablations.json")


def main(options: Options) -> None:
    detector = ["--detector", options.detector] if options.detector else []
    crops = sdfvd(options.data, options.out / "data", *detector)
    reframed = framed_as_dfdc(crops, options.out / "reframed_crops")
    bench = Bench({"DFDC": options.dfdc, "SDFVD": crops, "reframed": reframed}, options.out)
    parts = {"probes": measure_probes, "ours": measure_ours, "verdicts": measure_verdicts}
    for part in options.parts:
        (parts | {"ablations": measure_ablations})[part](bench)


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
