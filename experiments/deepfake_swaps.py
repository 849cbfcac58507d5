"""Real face swaps: finetune.py beside simpler methods, and without each of the paper's ideas.

Time: 40 minutes with --other-seeds 1.
Data: SDFVD's videos_real/ and videos_fake/, from https://doi.org/10.17632/bcmkfgct2s.1

The networks train through train.py, one on each core. Their last checkpoints are scored on the test
videos as they are, and under strong JPEG compression. It needs scikit-learn.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from common.colors import Normalize
from common.config import parse_flags
from common.encoders import EXAMPLE, build_encoder, describe
from common.files import write_json
from common.inference import Inference
from common.logs import log
from common.metrics import Roc
from common.script import run_script
from deepfake.augmentation import self_blend
from deepfake.dataset import EvaluationFrames
from deepfake.formats.selection import Selection
from deepfake.inference.evidence import evidence_maps
from deepfake.inference.perturbations import Perturbation
from deepfake.metrics import score
from deepfake.model import build_normalize
from deepfake.weights import load_trained

from .downloads import sdfvd
from .scripts import over_seeds, print_table, run

RECIPES: dict[str, list[object]] = {
    "finetune.py": ["finetune"],
    "no independence loss": ["finetune", "--independence-weight", 0],
    "no AGDA": ["finetune", "--augmented-weight", 0],
    "one map": ["finetune", "--maps", 1],
    "self-blends only": ["finetune", "--self-blend", "--real-only"],
    "small.py": ["small"],
}
STRONG_JPEG = Perturbation("jpeg", 10)
CPU = Inference(torch.device("cpu"), batch_size=16, workers=0)
Figures = dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Train six networks with several seeds, and three linear classifiers."""

    data: Path
    """SDFVD, unpacked; or crops in train/ and test/, each with real/ and fake/."""
    out: Path = Path("runs/deepfake_swaps")
    """The folder for the runs and result.json. The same command continues it."""
    seeds: int = 3
    """Runs of finetune.py."""
    other_seeds: int = 3
    """Runs of each other network."""
    detector: Path | None = None
    """prepare.py's flag, for an offline machine."""


def frames_of(folder: Path, size: int) -> EvaluationFrames:
    return EvaluationFrames(
        Selection().open_crops(folder), size, 20, stride=None, centre_crop=False
    )


def both_ways(frames: EvaluationFrames) -> dict[str, EvaluationFrames]:
    return {"video_auc": frames, "under_jpeg": frames.perturbed(STRONG_JPEG)}


def measure_network(options: Options, kind: str, seed: int) -> Figures:
    out = options.out / f"{kind.removesuffix('.py').replace(' ', '_')}{seed}"
    if (saved := out / "figures.json").exists():
        return json.loads(saved.read_text())
    data = ["--data", options.data / "train"]
    run("deepfake/train.py", "--cfg", *RECIPES[kind], *data, "--seed", seed, "--out", out)
    model, cfg, *_ = load_trained(out / "checkpoints/last.pt")
    test = frames_of(options.data / "test", cfg.input_size)
    figures = {n: score(model, f, CPU).metrics()["video_auc"] for n, f in both_ways(test).items()}
    if cfg.self_blend:
        figures |= evidence_in_masks(model, test)
    log.info(f"{kind}, seed {seed}: {figures}")
    write_json(saved, figures)
    return figures


def evidence_in_masks(model: torch.nn.Module, frames: EvaluationFrames) -> Figures:
    """On self-blends of real test crops: the share of the evidence for fake that the mask holds."""
    rng, inside, areas = np.random.default_rng(0), [], []
    for index in np.flatnonzero(~are_fake(frames)[frames.video_of_frame])[::2]:
        _, blend, mask = self_blend(frames[index], 1.3, rng)
        images = build_normalize()(torch.from_numpy(blend[None]))
        for_fake = evidence_maps(model, images)[0].relu().numpy()  # type: ignore[arg-type]
        region = mask > 0.1 * mask.max()
        inside.append(for_fake[region].sum() / max(for_fake.sum(), 1e-12))
        areas.append(region.mean())
    return {"evidence_in_mask": float(np.mean(inside)), "mask_area": float(np.mean(areas))}


def are_fake(frames: EvaluationFrames) -> np.ndarray:
    return np.array([entry.is_fake for entry in frames.videos.entries])


def laplacian_energies(pixels: torch.Tensor) -> dict[str, np.ndarray]:
    greys = [cv2.cvtColor(each, cv2.COLOR_RGB2GRAY).astype("f4") for each in pixels.numpy()]
    energies = np.square([cv2.Laplacian(grey, -1) for grey in greys])
    cells = energies.reshape(len(greys), 7, 54, 7, 54).mean((2, 4))
    return {"49 Laplacian energies, linear": np.log(cells + 0.01).reshape(len(greys), -1)}


def frozen_encoder() -> Callable[[torch.Tensor], dict[str, np.ndarray]]:
    encoder, own = build_encoder(EXAMPLE, True, 224, num_classes=0).eval(), describe(EXAMPLE)
    normalize = Normalize(own.mean, own.std)

    def features(pixels: torch.Tensor) -> dict[str, np.ndarray]:
        tokens, (middle,) = encoder.forward_intermediates(normalize(pixels), [5])
        return {
            "encoder's class token, linear": encoder.forward_head(tokens).numpy(),
            "its middle layer on the face, linear": middle[..., 4:12, 4:12].mean((2, 3)).numpy(),
        }

    return features


def measure_linear(
    data: Path, features: Callable[[torch.Tensor], dict[str, np.ndarray]], size: int
) -> dict[str, list[Figures]]:
    """Logistic regression on each kind of features. It has no seed."""

    def extract(frames: EvaluationFrames) -> dict[str, np.ndarray]:
        batches = CPU.map(features, frames).batches
        return {name: np.concatenate([each[name] for each in batches]) for name in batches[0]}

    train, test = frames_of(data / "train", size), frames_of(data / "test", size)
    fitted = {
        kind: make_pipeline(StandardScaler(), LogisticRegression(C=0.05, max_iter=2000)).fit(
            rows, are_fake(train)[train.video_of_frame]
        )
        for kind, rows in extract(train).items()
    }
    result: dict[str, list[Figures]] = {kind: [{}] for kind in fitted}
    for name, frames in both_ways(test).items():
        for kind, rows in extract(frames).items():
            scores, videos = fitted[kind].predict_proba(rows)[:, 1], test.video_of_frame
            means = np.bincount(videos, scores) / np.bincount(videos)
            result[kind][0][name] = Roc.of(means, are_fake(test)).auc()
    return result


def main(options: Options) -> None:
    detector = ["--detector", options.detector] if options.detector else []
    options = replace(options, data=sdfvd(options.data, options.out / "data", *detector))
    if not (saved := options.out / "linear.json").exists():
        energies = measure_linear(options.data, laplacian_energies, 378)
        write_json(saved, energies | measure_linear(options.data, frozen_encoder(), 224))
    result = json.loads(saved.read_text())
    torch.set_num_threads(1)
    measure, (ours, *others) = partial(measure_network, options), RECIPES
    result |= over_seeds(measure, [ours], options.seeds)
    result |= over_seeds(measure, others, options.other_seeds, least=1)
    print_table("model", result, options.out / "result.json")


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
