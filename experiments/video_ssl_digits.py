"""Does pretraining help on real video? Lip reading of GRID's ten digits, with three seeds.

Time: 55 minutes.
Data: clips of talker 1 in https://zenodo.org/records/3625687. Our exact cut cannot be rebuilt.

It compares RGB's retrieval after each kind of pretraining with what needs no pretraining, searches
one long video by time, and fine-tunes on a tenth of the labels.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F

from common.config import parse_flags
from common.errors import require
from common.files import write_text
from common.formats.videos import Video, write_video
from common.script import run_script
from video_ssl.formats.prepared import write_seekable
from video_ssl.metrics import recalls

from .scripts import evaluate, over_seeds, print_table, run

# Each kind's data and flags. The differences come straight from the raw clips.
KINDS = {
    "difference_guided": ("raw", "--second-view difference"),
    "difference_mixed": ("raw", "--second-view difference --mode mixed"),
    "untrained": ("prepared", "--mode rgb --max-steps 0"),
    "rgb": ("prepared", "--mode rgb"),
    "independent": ("prepared", "--mode independent"),
    "mixed": ("prepared", "--mode mixed"),
    "guided": ("prepared", "--mode guided"),
    "released_sign": ("prepared", "--released-sign"),
    "noisy_guided": ("noisy", "--mode guided"),
    "noisy_mixed": ("noisy", "--mode mixed"),
}
# Both classifiers get these, and train their backbones at the full rate.
FINETUNING = (
    "--label-fraction 0.1 --optimizer adamw --lr 1e-3 --steps 300 --batch-size 16 --flip 0 "
    "--color-jitter 0 --grey 0 --cache-megabytes 100 --checkpoint-every 300"
)
ENCODER = "timm/vit_small_patch14_dinov2.lvd142m"
ENCODERS_CLIPS = "long_frames, stride, crop_size, short_side = 3, 4, 84, (84, 84)\n"
Part = Literal["pretraining", "baselines", "moments", "finetuning"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Pretrain on the spoken digits in each mode, beside baselines; then search, and fine-tune."""

    data: Path
    """The clips, in train/DIGIT/ and test/DIGIT/."""
    out: Path = Path("runs/video_ssl_digits")
    """The folder for the prepared clips, the runs and the results. The same command continues."""
    seeds: int = 3
    """Runs of each kind."""
    parts: tuple[Part, ...] = ("pretraining", "baselines", "moments", "finetuning")
    """moments needs the runs of difference_guided, and finetuning those of guided."""
    kinds: tuple[str, ...] = tuple(KINDS)
    """Of pretraining."""


def clips_of(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*/*") if not path.name.startswith("."))


def frames_of(path: Path, short_side: int | None = None) -> np.ndarray:
    return np.stack([frame.pixels for frame in Video(path, short_side).frames()])


def with_noisy_flow(prepared: Path, out: Path) -> None:
    """A copy in which half the training videos' flow is noise, as if its method had failed."""
    shutil.copytree(prepared, out, dirs_exist_ok=True)
    rng = np.random.default_rng(0)
    for path in clips_of(out / "videos_flow/train")[::2]:
        flow = frames_of(prepared / path.relative_to(out)).astype(float)
        coarse = rng.normal(127.5, flow[..., :2].std(), (len(flow), 8, 8, 3))
        noise = coarse.repeat(8, 1).repeat(8, 2).clip(0, 255).astype(np.uint8)
        write_video(path, noise, 25, "libx264rgb", "rgb24", {"crf": "14"})


def pretrain(options: Options) -> None:
    out = options.out
    folders = {"raw": options.data, "prepared": out / "prepared", "noisy": out / "noisy"}
    if {KINDS[kind][0] for kind in options.kinds} != {"raw"}:
        paths = ["--data", options.data, "--out", out / "prepared"]
        run("video_ssl/prepare.py", *paths, "--short-side", 64)
        with_noisy_flow(out / "prepared", out / "noisy")

    def recall(kind: str, seed: int) -> dict[str, float]:
        data, folder = folders[KINDS[kind][0]], out / f"{kind}{seed}"
        flags = ["--seed", seed, *KINDS[kind][1].split(), "--data", data, "--out", folder]
        run("video_ssl/train.py", "--cfg", "grid_digits", *flags)
        found = evaluate("video_ssl", folder / "checkpoints/last.pt", data, "--modality", "rgb")
        return {"recall at 1": found["recall_at_1"]}

    table = over_seeds(recall, options.kinds, options.seeds)
    print_table("pretraining", table, out / "retrieval.json")


def score_baselines(options: Options) -> None:
    """Nearest neighbours by cosine, of whole clips at 32 pixels, and of a frozen image encoder."""
    out, result = options.out, {}
    files = [clips_of(options.data / split) for split in ("test", "train")]
    labels = [np.array([path.parent.name for path in each]) for each in files]
    pixels = [
        torch.from_numpy(np.stack([frames_of(p, 32) for p in each])).float() for each in files
    ]
    for name, (test, train) in {
        "pixels": pixels,
        "differences": [x.diff(dim=1) for x in pixels],
    }.items():
        asked, searched = (F.normalize((x - train.mean(0)).flatten(1)) for x in (test, train))
        result[name] = recalls(asked, labels[0], searched, labels[1])["recall_at_1"]
    write_text(out / "encoder.py", ENCODERS_CLIPS)
    flags = ["--cfg", out / "encoder.py", "--clips", 2, "--batch-size", 8]
    result["encoder"] = evaluate("video_ssl", ENCODER, options.data, *flags)["recall_at_1"]
    table = {name: [{"recall at 1": value}] for name, value in result.items()}
    print_table("features", table, out / "baselines.json")


def find_moments(options: Options) -> None:
    """The training clips are the queries. A moment's digit is the one at its middle."""
    out, clips = options.out, clips_of(options.data / "test")
    clips = [clips[index] for index in np.random.default_rng(0).permutation(len(clips))]
    frames, rate = [frames_of(path) for path in clips], Video(clips[0]).rate
    digit_at = np.repeat([path.parent.name for path in clips], [len(each) for each in frames])
    write_seekable(out / "long.mp4", np.concatenate(frames), rate)
    shutil.copytree(options.data / "test", out / "files", dirs_exist_ok=True)  # it gets a gallery
    kinds: dict[str, list[object]] = {
        "files": ["--gallery", out / "files"],
        "moments": ["--gallery", out / "long.mp4", "--window", 0.4],
    }

    def found(kind: str, seed: int) -> dict[str, float]:
        model, hits = (
            out / f"difference_guided{seed}/checkpoints/last.pt",
            out / f"{kind}{seed}.json",
        )
        flags = ["--checkpoint", model, *kinds[kind], "--clips", 3, "--json", hits]
        run("video_ssl/predict.py", options.data / "train", *flags)

        def digit(hit: dict) -> str:
            if kind == "files":
                return Path(hit["file"]).parent.name
            return digit_at[int((hit["start"] + hit["end"]) / 2 * rate)]

        rows = json.loads(hits.read_text())
        right = [digit(row["neighbours"][0]) == Path(row["file"]).parent.name for row in rows]
        return {"right digit": float(np.mean(right))}

    print_table("gallery", over_seeds(found, kinds, options.seeds), out / "moments.json")


def finetune(options: Options) -> None:
    out, data = options.out, options.out / "prepared"

    def top1(kind: str, seed: int) -> dict[str, float]:
        folder, pretrained = out / f"{kind}{seed}", out / f"guided{seed}/checkpoints/last.pt"
        start = ["--scratch", "grid_digits"] if kind == "scratch" else ["--init", pretrained]
        flags = [*FINETUNING.split(), "--backbone-lr-scale", 1, "--seed", seed, "--out", folder]
        run("video_ssl/finetune.py", *start, *flags, "--data", data)
        last = folder / "checkpoints/last.pt"
        return {"top-1": evaluate("video_ssl", last, data, "--clips", 3, "--crops", 1)["top1"]}

    table = over_seeds(top1, ["scratch", "pretrained"], options.seeds)
    print_table("start", table, out / "top1.json")


def main(options: Options) -> None:
    require(set(options.kinds) <= set(KINDS), f"--kinds: choose from {', '.join(KINDS)}.")
    parts = {
        "pretraining": pretrain,
        "baselines": score_baselines,
        "moments": find_moments,
        "finetuning": finetune,
    }
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
