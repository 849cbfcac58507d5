"""The memory that training and saving two million classes takes on CPUs. It needs Linux."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from common.checkpoint import read_torch_file
from common.config import parse_flags
from common.errors import require
from common.script import run_script
from experiments.scripts import ROOT

from .face_training_cases import write_people
from .measure import children, private_mb


@dataclass(frozen=True, kw_only=True)
class Options:
    """Train three steps with --sample-rate 0.1 and save. It needs 17 GB of temporary disk space."""

    ranks: Positional[tuple[int, ...]] = (2, 4)
    """The numbers of ranks to try."""
    classes: int = 2_000_000
    """The number of people."""


def peaks_mb(people: Path, ranks: int, out: Path) -> tuple[float, float]:
    """The most that one rank used, and that all processes used at one time."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    flags = ["--cfg", "ms1mv2_mobilefacenet", "--data", people, "--sample-rate", 0.1]
    flags += ["--batch-size", 64, "--max-steps", 3, "--device", "cpu", "--out", out]
    command = [
        sys.executable,
        *launcher,
        f"--nproc_per_node={ranks}",
        ROOT / "face/train.py",
        *flags,
    ]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    of_one = of_all = 0.0
    with subprocess.Popen(list(map(str, command)), env=variables, stderr=subprocess.DEVNULL) as job:
        while job.poll() is None:
            of_one = max([of_one, *map(private_mb, children(job.pid))])
            of_all = max(of_all, private_mb(job.pid))
            time.sleep(0.1)
    require(not job.returncode, f"{' '.join(map(str, command))} failed. Run it to see why.")
    return of_one, of_all


def main(options: Options) -> None:
    for ranks in options.ranks:
        with tempfile.TemporaryDirectory() as folder:
            began, out = time.perf_counter(), Path(folder, "run")
            of_one, of_all = peaks_mb(write_people(Path(folder), options.classes), ranks, out)
            centres = read_torch_file(out / "checkpoints/last.pt")["head"]["centres"]
            assert centres.shape == (options.classes, 512)
        print(
            f"{ranks} ranks: {of_one / 1e3:.1f} GB on the largest, {of_all / 1e3:.1f} GB in all, "
            f"{time.perf_counter() - began:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
