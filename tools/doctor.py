"""Tell in a few minutes whether a long job will work here, and how long it will take.

usage: ./launch.sh doctor [--device auto|cpu|cuda]     the machines alone
       ./launch.sh doctor TASK [train.py's flags]      and that recipe on them

Under sbatch, ask for what the job will get. It leaves no run folder, and touches none.
"""

import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

if __spec__ is None:  # started by path
    script = Path(__file__).resolve()
    sys.path[0] = str(script.parents[1])
    __spec__ = ModuleSpec(f"{script.parent.name}.{script.stem}", None)

from dataclasses import dataclass

from common.config import parse_flags
from common.options import DeviceName
from common.script import run_script


@dataclass(frozen=True, kw_only=True)
class Options:
    device: DeviceName = "auto"


def examine_machines(options: Options) -> None:
    from common.distributed import process_group

    from .machines import Findings, check_machines

    with process_group(options.device) as device:
        check_machines(device, findings := Findings())
        findings.conclude()


def examine_recipe(train: Path, flags: list[str]) -> None:
    """Run the task's own train.py, with a `Run` that measures instead of training."""
    import runpy
    from unittest import mock

    from .trial_run import TrialRun

    with (
        mock.patch("common.run.Run", TrialRun),
        mock.patch("sys.argv", [str(train), *flags]),
        mock.patch("sys.path", [str(train.parents[1]), *sys.path]),
    ):
        runpy.run_module(f"{train.parent.name}.train", run_name="__main__")


if __name__ == "__main__":
    if {"-h", "--help"} & set(sys.argv):
        print(__doc__)
    elif sys.argv[1:] and not sys.argv[1].startswith("-"):
        examine_recipe(Path(sys.argv[1]).resolve(), sys.argv[2:])
    else:
        run_script(lambda: examine_machines(parse_flags(Options)))
