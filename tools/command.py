"""The installed `vision-recipes` command: launch.sh, with the interpreter it was installed for."""

import os
import sys
from pathlib import Path


def main() -> None:
    package = Path(__file__).resolve().parents[1]
    # An editable install is the clone itself.
    launcher = next(filter(Path.exists, (package / "_source/launch.sh", package / "launch.sh")))
    variables = os.environ | {"PYTHON": sys.executable, "VISION_RECIPES_INSTALLED": "yes"}
    os.execvpe("bash", ["bash", str(launcher), *sys.argv[1:]], variables)
