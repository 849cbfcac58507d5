"""The engine under every prepare.py. It keeps a folder equal to what a fresh run would write.

A task names its jobs, and says how one is made. The engine redoes those whose sources have changed,
and removes the files of those that have gone, but only files that it wrote itself.
"""

from .engine import LONG_WAIT, Preparing, report_skipped
from .jobs import Job, Outcome, Work

__all__ = ["LONG_WAIT", "Job", "Outcome", "Preparing", "Work", "report_skipped"]
