"""Finds common/ for a script in this folder, which may be copied to any name and depth below it."""

import sys
from pathlib import Path

here = Path(__file__).resolve().parent
root = next((up for up in here.parents if (up / "common/start.py").is_file()), here.parent)
sys.path.insert(0, str(root))
try:
    from common.start import package_of as package_of
except ModuleNotFoundError as error:
    sys.exit(f"error: {error}. Move {here} below the folder that holds common/.")
