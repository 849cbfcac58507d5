"""A run's metrics over time: `metrics.jsonl`, the dashboards and `curves.png`."""

import contextlib
import importlib.util
import json
import math
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError, require
from ..files import atomic_write, is_there, write_text, writing
from ..formats.figures import escape_math, new_figure, render
from ..logs import log
from .run_folder import RunFolder

_NOT_CURVES = {"step", "epoch", "split", "count", "skipped"}
_COLUMNS = 4
Rows = Iterable[Mapping[str, Any]]
Line = dict[int, list[float]]
"""For each step, the values of the runs that logged it."""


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
                dir=str(folder.path),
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
        figure = draw_curves({"": [read_history(self._folder.metrics)]})
        with atomic_write(self._folder.curves) as file:
            file.write(render(figure))

    def close(self) -> None:
        for board in self._loggers:
            board.close()


def draw_curves(groups: Mapping[str, Sequence[Rows]]) -> Any:
    """A panel for each training and each validation metric, with a line for each group and set.

    A group of several runs' histories is drawn as their mean, in a band of one deviation.
    """
    panels = _sort_into_panels(groups)
    labels = list(dict.fromkeys(label for lines in panels.values() for label in lines))
    columns = max(1, min(_COLUMNS, len(panels)))
    figure_rows = max(1, math.ceil(len(panels) / columns))
    figure = new_figure(3.2 * columns, 2.4 * figure_rows + 0.3 * any(labels))
    legend: dict[str, Any] = {}
    for number, ((split, metric), lines) in enumerate(panels.items()):
        axes = figure.add_subplot(figure_rows, columns, number + 1)
        for label, line in lines.items():
            steps = sorted(line)
            mean = np.array([np.mean(line[step]) for step in steps])
            deviation = np.array([np.std(line[step], ddof=len(line[step]) > 1) for step in steps])
            color = f"C{labels.index(label) if any(labels) else int(split != 'train')}"
            (drawn,) = axes.plot(steps, mean, color=color, marker="." if len(steps) < 40 else None)
            axes.fill_between(
                steps, mean - deviation, mean + deviation, color=color, alpha=0.2, lw=0
            )
            legend |= {escape_math(label): drawn} if label else {}
        axes.set(title=f"{split} {escape_math(metric)}", xlabel="step")
        axes.locator_params(axis="x", nbins=4, integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
    if legend:
        figure.legend(
            list(legend.values()), list(legend), loc="outside lower center", ncols=columns
        )
    if not panels:
        figure.text(0.5, 0.5, "No step has been logged yet.", ha="center")
    return figure


def _sort_into_panels(
    groups: Mapping[str, Sequence[Rows]],
) -> dict[tuple[str, str], dict[str, Line]]:
    panels: dict[tuple[str, str], dict[str, Line]] = defaultdict(dict)
    named = [(name, row) for name, runs in groups.items() for rows in runs for row in rows]
    for name, row in sorted(named, key=lambda each: each[1]["split"]):
        for key, value in row.items():
            set_name, _, metric = key.rpartition("/")
            if metric not in _NOT_CURVES and value is not None:
                label = ": ".join(filter(None, (name, set_name)))
                line = panels[row["split"], metric].setdefault(label, {})
                line.setdefault(row["step"], []).append(value)
    return panels
