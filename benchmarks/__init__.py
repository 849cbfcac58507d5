"""Speed and memory, as ratios against a baseline in the same run."""

import sys
from pathlib import Path

# The tasks are imported by name here, and PyPI has a `face` of its own.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
