"""The chores that every task shares. Each module works alone; `run.Run` ties them together."""

import os

from .runtime.moved import OldPlaces

# It must be set before torch is imported. By default an idle OpenMP thread spins for milliseconds,
# and on a busy machine so takes the core from the very thread that it is waiting for.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")

# Where released modules and names have gone. Their old imports keep working.
_OLD_PLACES = OldPlaces(
    __name__,
    {
        "allocator": "runtime.allocator",
        "board": "runtime.boards",
        "cache": "files",
        "checkpointer": "runtime.checkpointer",
        "curves": "runtime.curves",
        "flags": "config",
        "folders": "formats.folders",
        "history": "runtime.history",
        "images": "formats.images",
        "launcher": "cluster",
        "launcher.VARIABLE": "cluster.LAUNCHER_VARIABLE",
        "launcher.asks_to_stop": "cluster.launcher_asks_to_stop",
        "launcher.is_present": "cluster.has_launcher",
        "lists": "formats.lists",
        "prepared": "formats.prepared",
        "profiling": "runtime.profiling",
        "provenance": "runtime.provenance",
        "ranks": "cluster",
        "recipes": "config",
        "reporter": "runtime.reporter",
        "requirements": "runtime.requirements",
        "resume": "runtime.resume",
        "run_folder": "runtime.run_folder",
        "sampler": "data",
        "scores": "runtime.scores",
        "slurm": "cluster",
        "stopping": "cluster",
        "strings": "formats.strings",
        "tables": "files",
        "text": "formats.text",
        "timm_models": "checkpoint",
        "updates": "runtime.updates",
        "videos": "formats.videos",
        "wandb_board": "runtime.boards",
        "weights": "checkpoint",
    },
)
__getattr__ = _OLD_PLACES.module
