"""A run's metrics over time: `metrics.jsonl`, the dashboards and `curves.png`."""

import contextlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..files import is_there, write_text, writing
from .curves import draw_curves
from .loggers import TensorBoardLogger, WandbLogger
from .run_folder import RunFolder


def read_history(path: Path) -> list[dict[str, Any]]:
    """The rows of a `metrics.jsonl`, without a line that a killed job left unfinished."""
    rows = []
    for line in path.read_bytes().splitlines() if is_there(path) else []:
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return rows


class History:
    """Continues a folder's history from `step`. Later rows are dropped: their steps run again."""

    def __init__(self, folder: RunFolder, step: int, wandb: WandbLogger | None = None) -> None:
        self._folder = folder
        kept = [row for row in read_history(folder.metrics) if row["step"] <= step]
        write_text(folder.metrics, "".join(json.dumps(row) + "\n" for row in kept))
        self._loggers: list[TensorBoardLogger | WandbLogger] = [
            TensorBoardLogger(folder.tensorboard, step),
            *([wandb] if wandb else []),
        ]

    def add(self, step: int, epoch: int, split: str, metrics: Mapping[str, float]) -> None:
        # JSON has no NaN.
        values = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        row = {"step": step, "epoch": epoch, "split": split, **values}
        with writing(path := self._folder.metrics), path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
        self.show(step, split, metrics)

    def show(self, step: int, group: str, metrics: Mapping[str, float]) -> None:
        """Add to the dashboards alone."""
        for board in self._loggers:
            board.add(step, group, metrics)

    def draw(self) -> None:
        draw_curves({"": [read_history(self._folder.metrics)]}, self._folder.curves)

    def close(self) -> None:
        for board in self._loggers:
            board.close()
