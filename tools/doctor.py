"""Tell in a few minutes whether a long job will work here, and how long it will take.

usage: ./launch.sh doctor [--device auto|cpu|cuda]     the machines alone
       ./launch.sh doctor TASK [train.py's flags]      and that recipe on them

Under sbatch, ask for what the job will get. It leaves no run folder, and touches none.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import sys
from dataclasses import dataclass
from pathlib import Path

from common.cluster import DeviceName
from common.config import parse_flags
from common.script import run_script
from common.start import package_of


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

    import common.run

    from .trial_run import TrialRun

    sys.argv[:] = [str(train), *flags]
    common.run.Run = TrialRun  # type: ignore[misc]  # before train.py imports it
    runpy.run_module(f"{package_of(train)}.{train.stem}", run_name="__main__")


if __name__ == "__main__":
    if {"-h", "--help"} & set(sys.argv):
        print(__doc__)
    elif sys.argv[1:] and not sys.argv[1].startswith("-"):
        examine_recipe(Path(sys.argv[1]).resolve(), sys.argv[2:])
    else:
        run_script(lambda: examine_machines(parse_flags(Options)))
