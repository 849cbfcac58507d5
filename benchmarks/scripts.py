"""Starting the product's own scripts, as a user would."""

import os
import subprocess
import sys
from pathlib import Path

from common.errors import require

ROOT = Path(__file__).resolve().parents[1]


def run(script: str, *flags: object, threads: int = 1) -> None:
    command = [sys.executable, str(ROOT / script), *map(str, flags)]
    variables = os.environ | {"OMP_NUM_THREADS": str(threads)}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    require(not done.returncode, f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
