"""The run folder's layout, its lock, and its summary."""

import json
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, Literal

from ..files import locked_folder, reading, write_json

FORMAT_VERSION = 1

Status = Literal["running", "finished", "stopped", "interrupted", "failed"]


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
