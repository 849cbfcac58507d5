"""The run folder's layout, its lock, and its summary."""

import contextlib
import errno
import fcntl
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from ..errors import UserError
from ..files import cannot_write, write_json
from ..logs import log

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
        self.summary = path / "summary.json"
        self.checkpoints = path / "checkpoints"
        self.last = self.checkpoints / "last.pt"
        self.previous = self.checkpoints / "previous.pt"
        self.best = self.checkpoints / "best.pt"

    def snapshot(self, epoch: int) -> Path:
        return self.checkpoints / f"epoch_{epoch:04d}.pt"

    def holds_run(self) -> bool:
        return any(self.checkpoints.glob("*.pt"))

    def write_summary(self, status: Status, **facts: Any) -> None:
        write_json(self.summary, {"format_version": FORMAT_VERSION, "status": status, **facts})

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder and keep other runs out. The lock ends with this process, however."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file = (self.path / ".lock").open("a")
        except OSError as error:
            raise cannot_write(self.path, error) from error
        with file:
            try:
                # Unlike flock, lockf is not inherited by loader workers that outlive a kill.
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise UserError(
                        f"Another run is using {self.path}. Wait for it, or choose another --out."
                    ) from None
                log.warning(f"{self.path} cannot be locked. Start only one run in it.")
            yield
