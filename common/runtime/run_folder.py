"""The run folder: its layout, its summary, and the record of what ran."""

import contextlib
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, Literal

from ..distributed import world_size
from ..errors import name_some, require
from ..files import atomic_write, is_record, is_there, locked_folder, reading, write_json
from ..logs import log
from ..options import CommonConfig, plain_values
from ..start import COMMON, source_folder

FORMAT_VERSION = 1

Status = Literal["running", "finished", "stopped", "interrupted", "failed"]
_PACKAGES = ("torch", "torchvision", "numpy", "pillow", "timm", "av")
_MANY_ENTRIES = 100


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.json"
        self.source = path / "source.zip"
        self.log = path / "log.txt"
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.curves = path / "curves.png"
        self.trace = path / "trace.json"
        self.wandb_id = path / "wandb_id.txt"
        self.hangs = path / "hangs.json"
        self.summary = path / "summary.json"
        self.checkpoints = path / "checkpoints"
        self.last = self.checkpoints / "last.pt"
        self.previous = self.checkpoints / "previous.pt"
        self.best = self.checkpoints / "best.pt"

    def snapshot(self, epoch: int) -> Path:
        return self.checkpoints / f"epoch_{epoch:04d}.pt"

    def holds_run(self) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError), reading(self.checkpoints):
            return any(path.suffix == ".pt" for path in self.checkpoints.iterdir())
        return False

    def refuse_other_files(self) -> None:
        """Before a new run writes files of these names."""
        if self.holds_run() or not self.path.is_dir():
            return
        files = [self.config, self.summary, self.hangs]
        if not is_record(self.config):
            files += [self.metrics, self.curves, self.source, self.trace]
        others = [file for file in files if is_there(file) and not is_record(file)]
        require(not others, f"The run would replace {name_some(others)}. Choose another --out.")

    def write_summary(self, status: Status, **facts: Any) -> None:
        write_json(self.summary, {"format_version": FORMAT_VERSION, "status": status, **facts})

    def count_hang(self, saved_step: int | None) -> int:
        """Note a hang, and return how many there have been since that step was saved."""
        record: dict[str, Any] = {"format_version": FORMAT_VERSION, "step": saved_step, "hangs": 1}
        with suppress(OSError, ValueError, KeyError, TypeError):
            if (before := json.loads(self.hangs.read_bytes()))["step"] == saved_step:
                record["hangs"] = before["hangs"] + 1
        write_json(self.hangs, record)
        return record["hangs"]

    def locked(self) -> AbstractContextManager[None]:
        return locked_folder(self.path, "run")


def record_provenance(folder: RunFolder, cfg: CommonConfig, step: int, precision: str) -> None:
    task = source_folder(type(cfg))  # a notebook has none
    write_json(
        folder.config,
        {
            "format_version": FORMAT_VERSION,
            "task": cfg.TASK,
            "config": plain_values(cfg),
            "command": sys.argv,
            "ranks": world_size(),
            "precision": precision,
            "versions": _versions(),
            "git_commit": _git_commit(task or Path.cwd()),
        },
    )
    sources = _read_sources([COMMON, task] if task else [COMMON], cfg.cfg)
    if step > 0 and (before := _read_archive(folder.source)):
        changed = sorted(n for n in before | sources if before.get(n) != sources.get(n))
        if not changed:
            return
        kept = folder.source.replace(folder.source.with_stem(f"source_until_step_{step}"))
        log.warning(
            f"The code has changed since this run last started: {name_some(changed, 20)}. "
            f"The earlier code is in {kept.name}."
        )
    with atomic_write(folder.source) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in sources.items():
            archive.writestr(name, content, zipfile.ZIP_DEFLATED)


def _read_sources(folders: list[Path], recipe: Path | None) -> dict[str, bytes]:
    files = {
        path.relative_to(folder.parent).as_posix(): path
        for folder in folders
        for path in sorted(_python_files(folder))
    }
    if recipe and recipe.is_file() and recipe.resolve() not in files.values():
        files[f"recipe/{recipe.name}"] = recipe
    return {name: path.read_bytes() for name, path in files.items() if path.is_file()}


def _python_files(root: Path) -> Iterator[Path]:
    """At any depth, but not inside environments and data sets, which may have millions of files."""
    for folder, subfolders, names in os.walk(root):
        code = [Path(folder, name) for name in names if name.endswith(".py")]
        is_data = not code and len(subfolders) + len(names) > _MANY_ENTRIES
        if is_data or "pyvenv.cfg" in names or "conda-meta" in subfolders:
            subfolders.clear()
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        yield from code


def _read_archive(path: Path) -> dict[str, bytes]:
    with (
        contextlib.suppress(OSError, zipfile.BadZipFile),
        reading(path),
        zipfile.ZipFile(path) as archive,
    ):
        return {name: archive.read(name) for name in archive.namelist()}
    return {}


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _git_commit(folder: Path) -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=10)
        return done.stdout.strip() or None
    return None
