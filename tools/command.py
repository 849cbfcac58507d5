"""The installed `vision-recipes` command: launch.sh, with the interpreter it was installed for."""

import os
import sys
from pathlib import Path


def main() -> None:
    launcher = Path(__file__).resolve().parents[1] / "launch.sh"
    variables = os.environ | {"PYTHON": sys.executable, "VISION_RECIPES_INSTALLED": "yes"}
    os.execvpe("bash", ["bash", str(launcher), *sys.argv[1:]], variables)
