"""Check a GPU in under nine minutes: its tests, then each paper's step against two baselines.

It needs no data and downloads nothing. What does not finish in time is reported as such.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from common.cluster import DeviceName, cores_per_rank
from common.config import parse_flags
from common.distributed import pick_device
from common.errors import require
from common.files import write_text
from common.script import run_script
from experiments.scripts import ROOT

from .steps import STEPS_IN_A_CALL

STEPS = ("face_step_ir50", "relabel_step", "htr_step", "deepfake_step", "video_ssl_step")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Run the GPU tests that do not compile, and time each paper's step. It writes card.md."""

    out: Path = Path("runs/card")
    """The folder for the table, and for each part's log."""
    minutes: float = 8.5
    """For all of it. The tests may take a third, and each step its share of what is left."""
    steps: tuple[str, ...] = STEPS
    """Cases of run.py."""
    device: DeviceName = "cuda"


def run_for(seconds: float, log: Path, *arguments: object) -> str:
    """Returns "passed", or else what went wrong."""
    command, offline = [sys.executable, *map(str, arguments)], os.environ | {"HF_HUB_OFFLINE": "1"}
    with (
        log.open("w") as file,
        subprocess.Popen(
            command, cwd=ROOT, env=offline, stdout=file, stderr=file, start_new_session=True
        ) as job,
    ):
        try:
            return f"failed: see {log.name}" if job.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return f"did not finish in {seconds:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)  # with all that it has started


def main(options: Options) -> None:
    deadline, out = time.monotonic() + 60 * options.minutes, options.out.absolute()
    device = pick_device(options.device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "The CPU"
    out.mkdir(parents=True, exist_ok=True)
    tests = ["-m", "pytest", "-q", "-m", "gpu", "-k", "not compile", "-n", min(6, cores_per_rank())]
    outcomes = [run_for(20 * options.minutes, out / "tests.log", *tests)]
    said = (out / "tests.log").read_text(errors="replace").strip().rpartition("\n")[2]
    counts = ", ".join(re.findall(r"\d+ (?:passed|failed|skipped|errors?)", said))
    lines = [
        f"{name}, torch {torch.__version__}. The GPU tests: {counts or outcomes[0]}.\n",
        "| step | authors' way, ms | fair baseline, ms | ours, ms | × authors' | × fair |",
        "|---|---|---|---|---|---|",
    ]
    print(*lines, sep="\n", flush=True)
    for number, step in enumerate(options.steps):
        seconds = (deadline - time.monotonic()) / (len(options.steps) - number)
        flags = [step, "--authors", "--device", device.type, "--json", out / f"{step}.json"]
        outcomes.append(run_for(seconds, out / f"{step}.log", "benchmarks/run.py", *flags))
        cells = [outcomes[-1], *[""] * 4]
        if outcomes[-1] == "passed":
            (row,) = json.loads((out / f"{step}.json").read_text())
            times = [
                1e3 * row[f"{side}_s"] / STEPS_IN_A_CALL[device.type]
                for side in ("authors", "baseline", "ours")
            ]
            cells = [*(f"{ms:,.1f}" for ms in times), *(f"{ms / times[2]:.2f}" for ms in times[:2])]
        lines.append(f"| {' | '.join([step, *cells])} |")
        print(lines[-1], flush=True)
    write_text(out / "card.md", "\n".join(lines) + "\n")
    require(
        set(outcomes) == {"passed"},
        f"Not all parts passed. {out} has their logs. For more time, raise --minutes.",
    )


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
