"""The face papers' claim, on real faces: does the kind of margin matter?

Time: 90 minutes.
Data: cfp-dataset.zip, from http://www.cfpw.io/, and as --lfw the folder that face_lfw takes

Each head trains one network on CFP's people who are in none of LFW's pairs, through train.py.
Fifty of them are held out to choose its learning rate. Then its snapshots are scored on LFW.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy.linalg
import torch
from torch import nn

from common.checkpoint import load_checkpoint
from common.cluster import cores_per_rank
from common.colors import Normalize
from common.config import parse_flags
from common.formats.figures import new_figure, save_figure
from common.inference import Inference
from common.script import run_script
from face.formats.pairs import EvaluationSet, open_evaluation_sets
from face.formats.people import People, open_people
from face.metrics import Embedder
from face.weights import load_trained

from .downloads import cfp
from .scripts import over_seeds, print_table, run

HEADS = {
    "normalised softmax": "--head cosface --margin 0",
    "ArcFace": "--head arcface",
    "CurricularFace": "--head curricularface",
}
RATES = {
    "normalised softmax": (0.004, 0.02, 0.1),
    "ArcFace": (0.001, 0.004, 0.02),
    "CurricularFace": (0.02, 0.1, 0.5),
}
"""To choose from. Higher ones do worse on the held-out people."""
CPU = Inference(torch.device("cpu"), workers=0)
_BATCH, _SNAPSHOTS = 64, 4


@dataclass(frozen=True, kw_only=True)
class Options:
    """Train one network with each margin and several seeds, and draw accuracy against steps."""

    data: Path
    """CFP's folder, which holds Data/list_name.txt."""
    lfw: Path
    """LFW's folder of people, with pairs.txt in it."""
    out: Path = Path("runs/face_claim")
    """The folder for the crops, the runs and the results. The same command continues it."""
    seeds: int = 3
    """Runs of each head."""
    backbone: str = "tiny"
    """train.py's flag."""
    epochs: int = 20
    """train.py's flag."""
    detector: Path | None = None
    """YuNet's ONNX file. By default it is downloaded from the model hub."""


def align(options: Options) -> None:
    lists = cfp(options.data, options.lfw / "pairs.txt", options.out)
    detector = ["--detector", options.detector] if options.detector else []
    photos = {"train": lists / "train.csv", "val": lists / "val.csv", "test": options.lfw}
    for split, data in photos.items():
        paths = ["--data", data, "--out", options.out / split]
        run("face/prepare.py", *paths, *detector, threads=cores_per_rank())


def train(options: Options, head: str, rate: float, seed: int) -> list[Path]:
    """Its snapshots, in order."""
    out = options.out / f"{head.split()[-1]}_{rate}_{seed}"
    recipe = ["--cfg", "small", "--backbone", options.backbone, *HEADS[head].split()]
    recipe += f"--lr {rate} --seed {seed} --batch-size {_BATCH} --epochs {options.epochs}".split()
    recipe += ["--keep-every", str(max(1, options.epochs // _SNAPSHOTS))]
    run("face/train.py", *recipe, "--data", options.out / "train", "--out", out)
    return sorted(out.glob("checkpoints/epoch_*.pt"))


def score(model: Embedder | Path, pairs: EvaluationSet) -> dict[str, float]:
    embed = Embedder.of(load_trained(model), CPU) if isinstance(model, Path) else model
    found = pairs.evaluate(embed)[0]
    return {name: found[name] for name in ("accuracy", "tar_at_far_1e-2")}


def choose_rates(options: Options, val: EvaluationSet) -> dict[str, float]:
    tries = {f"{head}, {rate}": (head, rate) for head in HEADS for rate in RATES[head]}
    runs = over_seeds(lambda name, seed: train(options, *tries[name], seed), tries, 1, least=1)
    found = {name: [score(snapshots[-1], val)] for name, (snapshots,) in runs.items()}
    print_table("on the held-out people", found, options.out / "rates.json")
    return dict(tries[name] for name in sorted(tries, key=lambda n: found[n][0]["accuracy"]))


def draw(steps: list[int], curves: dict[str, list[list[dict[str, float]]]], path: Path) -> None:
    figure = new_figure(6, 3.5)
    axes = figure.subplots()
    for head, runs in curves.items():
        accuracy = np.array([[each["accuracy"] for each in curve] for curve in runs])
        axes.plot(steps, accuracy.mean(0), marker=".", label=head)
        axes.fill_between(steps, accuracy.min(0), accuracy.max(0), alpha=0.2)
    axes.set(xlabel="steps", ylabel="accuracy on LFW", xlim=(0, None))
    axes.legend(title="the seeds' mean and range", frameon=False)
    save_figure(figure, path)


def fisherfaces(people: People, components: int = 200) -> Embedder:
    """Belhumeur et al., 1997: principal components of the pixels, then linear discriminants."""
    normalize = Normalize((0, 0, 0), (1, 1, 1))
    images = normalize(
        torch.from_numpy(np.stack([people.faces[i] for i in range(len(people.labels))]))
    )
    shrink = nn.Sequential(nn.AvgPool2d(4), nn.Flatten())
    pixels = shrink(torch.cat([images, images.flip(3)])).double().numpy()
    labels, mean = np.tile(people.labels, 2), pixels.mean(0)
    axes = np.linalg.eigh(np.cov(pixels.T))[1][:, -components:].T
    points = (pixels - mean) @ axes.T
    centres = np.stack([points[labels == person].mean(0) for person in range(len(people.names))])
    directions = scipy.linalg.eigh(np.cov(centres.T), np.cov((points - centres[labels]).T))[1]
    weight = torch.from_numpy(directions[:, -components // 2 :].T @ axes).float()
    linear = nn.Linear(*weight.shape[::-1])
    linear.load_state_dict({"weight": weight, "bias": -weight @ torch.from_numpy(mean).float()})
    return Embedder(nn.Sequential(shrink, linear), normalize, CPU)


def main(options: Options) -> None:
    align(options)
    out, pixels = options.out, Normalize((0.5,) * 3, (0.5,) * 3)
    val, test = open_evaluation_sets([out / "val", out / "test"]).values()
    rates = choose_rates(options, val)
    runs = over_seeds(lambda head, n: train(options, head, rates[head], n), HEADS, options.seeds)
    curves = {head: [[score(one, test) for one in own] for own in runs[head]] for head in HEADS}
    steps = [load_checkpoint(path, "face")["step"] for path in runs["ArcFace"][0]]
    draw(steps, curves, out / "curves.png")
    result = {
        "raw pixels": [score(Embedder(nn.Flatten(), pixels, CPU), test)],
        "Fisherfaces": [score(fisherfaces(open_people(out / "train")), test)],
    }
    for head, own in curves.items():
        early = f"accuracy after {steps[0]} steps"
        result[f"{head}, {rates[head]}"] = [c[-1] | {early: c[0]["accuracy"]} for c in own]
    print_table("model", result, out / "result.json")


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
