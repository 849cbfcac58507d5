"""Time each task's prepare, evaluate and predict against its peer and a tuned loop, on a CPU.

Every side is a process of its own. A small input counts with the start. A large one counts without
it: the small one's time is taken off.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tyro.conf import Positional

from common.config import parse_flags
from common.errors import require
from common.script import run_script
from common.scripts.outputs import format_columns
from experiments.scripts import ROOT
from relabel.formats.classes import imagenet_names

from .script_inputs import Inputs


class Case(NamedTuple):
    kind: str
    """Of the input."""
    counts: tuple[int, int]
    """The samples in the small input and in the large one."""
    checkpoint: str | None = None
    """By default the task's usual network."""


ROWS = {
    "face/prepare": Case("portraits", (1, 600)),
    "face/evaluate": Case("crops", (4, 100)),
    "face/predict": Case("portraits", (1, 128)),
    "relabel/prepare": Case("photos", (2, 200)),
    "relabel/prepare/clip": Case("photos", (2, 100), "clip"),
    "relabel/evaluate": Case("photos", (1, 200)),
    "relabel/predict": Case("photos", (1, 200)),
    "htr/prepare": Case("exports", (1, 10)),
    "htr/evaluate": Case("lines", (1, 600)),
    "htr/predict": Case("pages", (1, 5)),
    "deepfake/prepare": Case("talks", (4, 250)),
    "deepfake/evaluate": Case("swaps", (2, 200)),
    "deepfake/predict": Case("talks", (4, 250)),
    "video_ssl/prepare": Case("clips", (1, 6)),
    "video_ssl/evaluate": Case("clips", (2, 4)),
    "video_ssl/predict": Case("clips", (1, 4)),
    "video_ssl/predict/clip": Case("clips", (1, 40), "clip"),
}
_THROUGH_LOAD = """import importlib, json, pathlib, sys
task, checkpoint, data, options = sys.argv[1:]
files = sorted(f for f in pathlib.Path(data).rglob("*") if f.suffix in (".jpg", ".mp4"))
importlib.import_module(f"{task}.predict").load_predictor(checkpoint, **json.loads(options))(files)
"""


@dataclass(frozen=True, kw_only=True)
class Options:
    """Time the scripts. A ratio above 1 means that ours is faster."""

    names: Positional[tuple[str, ...]] = ()
    """Tasks, or rows such as face/predict. By default all."""
    data: Path
    """The folder of sample data that the tests use."""
    out: Path = Path("runs/benchmarks")
    """The folder for the inputs and the networks, which a later call takes again."""
    held_out: bool = False
    """Take the second set of inputs, on which nothing may be tuned."""
    kraken: Path | None = None
    """The bin/ of an environment with kraken, which needs its own torch."""


class Timed(NamedTuple):
    seconds: float
    result: Any


def timed(*command: object, read: Callable[[], Any] = lambda: None) -> Timed:
    with tempfile.TemporaryFile() as said:
        began = time.perf_counter()
        job = subprocess.Popen(list(map(str, command)), cwd=ROOT, stdout=said, stderr=said)
        status, seconds = job.wait(), time.perf_counter() - began
        said.seek(0)
        require(not status, f"{command} failed:\n{said.read()[-2000:].decode(errors='replace')}")
    return Timed(seconds, read())


@dataclass(frozen=True)
class Row:
    task: str
    script: str
    checkpoint: object
    inputs: Inputs
    kraken: Path | None

    @property
    def _detector(self) -> Path:
        return self.inputs.data / "face/face_detection_yunet_2023mar.onnx"

    def _options(self) -> dict[str, object]:
        if self.task == "video_ssl" and self.script != "prepare" and self.checkpoint != "clip":
            return {"clips": 4}
        detects = self.task in ("face", "deepfake") and self.script != "evaluate"
        as_the_peer = {"every": 1} if self.task == "deepfake" and detects else {}
        return {"detector": str(self._detector), **as_the_peer} if detects else {}

    def ours(self, data: Path, out: Path, *more: str) -> Timed:
        flags = [part for name, value in self._options().items() for part in (f"--{name}", value)]
        checkpoint, results = self.checkpoint, out / "results.json"
        if self.script == "prepare":
            flags += ["--teacher", checkpoint] if self.task == "relabel" else []
            flags += ["--data", data, "--out", out]
        else:
            flags += ["--checkpoint", checkpoint, "--json", results]
            flags += ["--data", data] if self.script == "evaluate" else [data]

        def read() -> Any:
            return self._count(out) if self.script == "prepare" else self._summarise(results)

        return timed(sys.executable, f"{self.task}/{self.script}.py", *flags, *more, read=read)

    def _count(self, out: Path) -> int:
        if self.task == "relabel":
            return len((out / "images.txt").read_text().splitlines())
        return sum(len(list(out.glob(each))) for each in ("**/*.jpg", "*.png", "videos/*/*.mp4"))

    def _summarise(self, results: Path) -> Any:
        """In the form that peers.py gives. Of a score, only how many samples it covers."""
        rows = json.loads(results.read_text())
        if self.script == "evaluate":
            return None if self.task == "face" else rows["count"]  # face counts its pairs
        if self.task == "relabel":
            return np.eye(1000)[[list(imagenet_names()).index(row["classes"][0]) for row in rows]]
        if self.task == "htr":
            return sum(len(row["lines"]) for row in rows)
        if self.task == "deepfake":
            faces = (row["faces"][0] for row in rows)
            return np.array([each["box"] for face in faces for each in face["frames"]])
        return np.array([row.get("embedding") or row["features"] for row in rows])

    def in_float32(self, data: Path, out: Path) -> Timed:
        return self.ours(data, out, "--precision", "fp32")

    def through_load(self, data: Path, out: Path) -> Timed:
        arguments = (self.task, self.checkpoint, data, json.dumps(self._options()))
        return timed(sys.executable, "-c", _THROUGH_LOAD, *arguments)

    def peer(self, data: Path, out: Path, *more: str) -> Timed:
        if self.task == "htr" and not more:
            return self._kraken(data, out)
        job = (self.task, self.script, self.checkpoint, data, out, self._detector)
        command = (sys.executable, "benchmarks/peers.py", *job, *more)
        return timed(*command, read=lambda: np.load(out / "result.npy"))

    def tuned(self, data: Path, out: Path) -> Timed:
        return self.peer(data, out, "--tuned")

    def _kraken(self, data: Path, out: Path) -> Timed:
        """Its reader has its default size, and has barely been trained, so no text is compared."""
        require(self.kraken, "htr's peer needs --kraken, the bin/ of its environment.")
        assert self.kraken
        ketos, models = self.kraken / "ketos", self.inputs.out / "kraken"
        if not any(models.glob("*.safetensors")):
            lines = self.inputs.folder("lines", 20).glob("*.jpg")
            timed(ketos, "train", "-f", "path", "-q", "fixed", "-N", 1, "-o", models, *lines)
        reader = next(models.glob("*.safetensors"))
        if self.script == "prepare":
            return timed(
                ketos, "compile", "-f", "xml", "-o", out / "a.arrow", *data.glob("*/*.xml")
            )
        if self.script == "evaluate":
            return timed(ketos, "test", "-f", "path", "-m", reader, *data.glob("*.jpg"))
        pages = [part for page in data.iterdir() for part in ("-i", page, out / f"{page.stem}.txt")]
        return timed(self.kraken / "kraken", *pages, "segment", "-bl", "ocr", "-m", reader)


def check(ours: Any, theirs: Any, name: str) -> None:
    """Counts and boxes may differ by a tenth. Other rows must be nearest to their own inputs'."""
    if ours is None or theirs is None:
        return
    counts = [len(each) if np.ndim(each) else int(each) for each in (ours, theirs)]
    agrees = abs(counts[0] - counts[1]) <= 0.1 * counts[1]
    if agrees and np.ndim(ours) and np.ndim(theirs):
        near = None
        if ours.shape[1] == 4:  # boxes, of which only the centre is the same at every scale
            near = 0.1 * ours[:, 2:].mean()
            ours, theirs = (boxes[:, :2] + boxes[:, 2:] / 2 for boxes in (ours, theirs))
        apart = np.linalg.norm(ours[:, None] - theirs[None], axis=2)
        agrees = counts[0] == counts[1] and np.diag(apart).mean() < (near or 0.7 * apart.mean())
    require(agrees, f"{name} gives another result than ours, with {counts[1]} for {counts[0]}.")


def measure(title: str, inputs: Inputs, kraken: Path | None) -> list[str]:
    (task, script, *_), (kind, counts, checkpoint) = title.split("/"), ROWS[title]
    row = Row(task, script, checkpoint or inputs.checkpoint(task), inputs, kraken)
    sides: dict[str, Any] = {"ours": row.ours, "peer": row.peer, "tuned": row.tuned}
    if row.script == "predict":
        sides |= {"load": row.through_load, "fp32": row.in_float32}
    small, large, results = {}, {}, {}
    for name, side in sides.items():
        runs = []
        for count in counts:
            with tempfile.TemporaryDirectory() as out:
                runs.append(side(inputs.folder(kind, count), Path(out)))
        small[name], large[name] = runs[0].seconds, runs[1].seconds - runs[0].seconds
        results[name] = runs[1].result
        check(results["ours"], results[name], f"{title}: {name}")
    cells = [title]
    for seconds in (small, large):
        cells += [f"{seconds['ours']:.1f}"]
        cells += [f"{seconds[side] / seconds['ours']:.2f}" for side in ("peer", "tuned")]
    return cells + [
        f"{large['peer'] / large[s]:.2f}" if s in sides else "" for s in ("load", "fp32")
    ]


def main(options: Options) -> None:
    inputs = Inputs(options.data.resolve(), options.out.resolve(), options.held_out)
    wanted = set(options.names)
    rows = [row for row in ROWS if not wanted or wanted & {row, row.partition("/")[0]}]
    require(rows, f"Name tasks or rows. The rows are {', '.join(ROWS)}.")
    starts = [timed(sys.executable, "-c", "import torch").seconds for _ in range(3)]
    print(f"Importing torch takes {min(starts):.1f} s.", flush=True)
    table = [["", "small s", "× peer", "× tuned", "large s", "× peer", "× tuned", "load", "fp32"]]
    for row in rows:
        table.append(measure(row, inputs, options.kraken))
        print(*table[-1], sep="\t", file=sys.stderr, flush=True)
    print(format_columns(table))


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
