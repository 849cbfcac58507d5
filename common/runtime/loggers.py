"""Scalars for TensorBoard, and for Weights & Biases."""

import contextlib
import importlib.util
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import UserError, require
from ..files import write_text, writing
from ..logs import log
from .run_folder import RunFolder


class TensorBoardLogger:
    """Continues after `step`: TensorBoard hides what an earlier start logged beyond it.

    SummaryWriter's thread dies on a full disk, and its caller then waits forever. This writes
    directly.
    """

    def __init__(self, folder: Path, step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import SessionLog

        self._folder = folder
        with writing(self._folder):
            folder.mkdir(exist_ok=True)
            self._file = EventsWriter(str(folder.absolute() / "events"), f".{time.time_ns()}")
        self._write(step + 1, session_log=SessionLog(status=SessionLog.START))

    def add(self, step: int, group: str, metrics: Mapping[str, float]) -> None:
        from tensorboardX.proto.summary_pb2 import Summary

        values = [
            Summary.Value(tag=f"{group}/{name}".encode(errors="replace").decode(), simple_value=v)
            for name, v in metrics.items()
        ]
        self._write(step, summary=Summary(value=values))

    def close(self) -> None:
        with contextlib.suppress(OSError):  # only what a failed write has already reported
            self._file.close()

    def _write(self, step: int, **content: object) -> None:
        from tensorboardX.proto.event_pb2 import Event

        with writing(self._folder):
            self._file.write_event(Event(wall_time=time.time(), step=step, **content))
            self._file.flush()


def require_wandb() -> None:
    require(importlib.util.find_spec("wandb"), "--wandb needs its package: pip install wandb")


class WandbLogger:
    """All starts of a run folder share one W&B run, whose id lies in the folder."""

    def __init__(self, project: str, folder: RunFolder, config: dict[str, Any]) -> None:
        import wandb

        if not folder.wandb_id.exists():
            write_text(folder.wandb_id, uuid.uuid4().hex[:16])
        try:
            self._run = wandb.init(
                project=project,
                id=folder.wandb_id.read_text(encoding="utf-8").strip(),
                resume="allow",
                name=folder.path.resolve().name,
                dir=folder.path,
                config=config,
                settings=wandb.Settings(console="off", quiet=True),
            )
        except wandb.Error as error:
            raise UserError(
                f"--wandb {project}: {' '.join(str(error).split()).rstrip('.')}. "
                "Run wandb login, or set WANDB_MODE=offline."
            ) from None
        # W&B's own counter cannot go back, and a resume may. So our step is the axis.
        self._run.define_metric("*", step_metric="step")
        self._working = True

    def add(self, step: int, group: str, metrics: Mapping[str, float]) -> None:
        try:
            if self._working:
                self._run.log({"step": step} | {f"{group}/{k}": v for k, v in metrics.items()})
        except Exception as error:  # a scheduler's signal also ends W&B's helper process
            self._working = False
            log.warning(f"W&B no longer takes metrics ({error}). They are in metrics.jsonl.")

    def close(self) -> None:
        if self._working:
            self._run.finish()
