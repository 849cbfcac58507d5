"""What a run tells its user: the log, the history and the summary. Rank 0 writes them."""

import contextlib
import math
import os
import time
from collections.abc import Mapping
from typing import Any, Literal, Self

import torch

from .. import cluster
from ..cluster import cores_per_rank
from ..distributed import gather_objects, is_main, world_size
from ..errors import UserError
from ..files import is_cached
from ..formats.splits import refuse_training_on_unseen, refuse_unfinished
from ..logs import log, log_to_console, log_to_file, stop_logging_to
from ..metrics import format_metrics, mean_over_sets
from ..options import CommonConfig, plain_values
from ..precision import Precision
from ..script import describe_error, is_first_to_fail
from ..start import task_folder
from ..workers import default_workers
from .checkpointer import Checkpointer
from .history import History, WandbLogger, require_wandb
from .run_folder import RunFolder, Status, record_provenance
from .timing import TrainingProgress

_SECONDS_BETWEEN_DRAWINGS = 300
_STARVING, _MOST_HANGS = 0.15, 3
_MORE_CORES = "Give each GPU 8 cores or more (sbatch --cpus-per-gpu 8), and leave --workers unset."


class Scores:
    def __init__(self, metric: str, direction: Literal["max", "min"]) -> None:
        self._metric, self._sign = metric, 1 if direction == "max" else -1
        self.last: dict[str, Any] | None = None
        self.best: dict[str, Any] | None = None
        self.untrained: dict[str, Any] | None = None

    def add(self, step: int, metrics: Mapping[str, float]) -> bool:
        """Record a validation, and return whether it is the best so far."""
        self.last = {"step": step} | {k: v for k, v in metrics.items() if math.isfinite(v)}
        if mean_over_sets(self.last, self._metric) is None:
            log.warning(f"This validation has no {self._metric}, so it cannot rank best.pt.")
        now, then = self._merit(self.last), self._merit(self.best or {})
        # Among equals the first stays, unless it is the start or neither could be ranked.
        if now > then or (now == then and (then == -math.inf or not (self.best or {})["step"])):
            self.best = self.last
        return self.best is self.last

    def warn_if_worse_than_untrained(self) -> None:
        if not (self.untrained and self.last):
            return
        before, after = (mean_over_sets(each, self._metric) for each in (self.untrained, self.last))
        if before is not None and after is not None and self._sign * (after - before) < 0:
            kept = " best.pt is the start." if self.best and not self.best["step"] else ""
            log.warning(
                f"Training did harm: {self._metric} was {before:.4f} before the first step, and is "
                f"now {after:.4f}.{kept} Try a lower --lr, or milder augmentation."
            )

    def _merit(self, metrics: Mapping[str, float]) -> float:
        value = mean_over_sets(metrics, self._metric)
        return -math.inf if value is None else self._sign * value

    def state_dict(self) -> dict[str, Any]:
        state = {"last": self.last, "best": self.best}
        return state | ({"untrained": self.untrained} if self.untrained else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.last, self.best = state["last"], state["best"]
        self.untrained = state.get("untrained")


class Reporter:
    def __init__(
        self, cfg: CommonConfig, folder: RunFolder, scores: Scores, stop: cluster.StopRequest
    ) -> None:
        self._cfg, self.folder, self._scores, self._stop = cfg, folder, scores, stop
        self.step = 0
        """What follows is reported for this step."""
        self.unreadable: list[set[int]] = []
        """Each loader's samples that were replaced."""
        self._stack = contextlib.ExitStack()
        self._history: History | None = None
        self._owns_summary = self._watches_loading = self._has_logged = False

    def __enter__(self) -> Self:
        log_to_console()
        if self._cfg.wandb:
            require_wandb()
        if is_main():
            self.folder.refuse_other_files()
            self._stack.enter_context(self.folder.locked())
            self._stack.callback(stop_logging_to, log_to_file(self.folder.log))
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with self._stack:
            if error is not None and self._owns_summary and is_first_to_fail():
                self._record_failure(describe_error(error))

    def _record_failure(self, message: str) -> None:
        with contextlib.suppress(UserError):  # the disk may be the cause
            self._write_summary("failed", error=message)
        self._append(f"error: {message}")

    def _append(self, text: str) -> None:
        with (
            contextlib.suppress(OSError),
            self.folder.log.open("a", encoding="utf-8", errors="backslashreplace") as file,
        ):
            file.write(f"{text}\n")

    def note(self, text: str) -> None:
        """Into the log, from any rank and any thread."""
        os.write(2, f"{text}\n".encode(errors="backslashreplace"))
        self._append(text)

    def hang(self, message: str) -> None:
        """The exit message of a run whose main thread is stuck."""
        if not cluster.send_exit_message(f"error: {message}"):
            os.write(2, f"error: {message}\n".encode(errors="backslashreplace"))
        if self._owns_summary:
            self._record_failure(message)
        self.requeue_after_hang()

    def requeue_after_hang(self) -> None:
        if not cluster.job_name():
            return
        with contextlib.suppress(UserError):  # without a count, it might restart for ever
            if (hangs := self.folder.count_hang(self._checkpointer.saved_step)) >= _MOST_HANGS:
                self.note(f"It has hung {hangs} times with no new checkpoint, so it ends.")
            else:
                cluster.send_status("hung")
                cluster.requeue(warned=True)

    def abandon_first_step(self) -> None:
        """In another thread, when a signal has come and the first step does not end."""
        if is_main():
            self.note("Interrupted within its first step. The same command continues the run.")
            self._write_summary("interrupted")
            cluster.send_status("interrupted")
            cluster.requeue(self._stop.is_warning)

    def introduce(self, precision: Precision, checkpointer: Checkpointer) -> None:
        cfg, device, resumed_from = self._cfg, precision.device, checkpointer.resumed_from
        self._checkpointer, self._precision = checkpointer, precision
        # An existing run keeps its summary until this one is known to fit it.
        self._owns_summary = resumed_from is None
        recipes = task_folder(type(cfg)) / "configs"
        if cfg.data and is_cached(cfg.data):
            log.info(f"This is demo data, generated into {cfg.data}. For your own, pass --data.")
        elif cfg.demo:
            log.warning(
                f"These are the demo's settings, which are too small for real data. "
                f"Use --cfg {recipes / 'small.py'}, or a paper's recipe beside it."
            )
        for path in (*cfg.training_sets, *cfg.val_data):
            refuse_unfinished(path)
        for path in cfg.training_sets:
            refuse_training_on_unseen(path)
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
        log.info(f"Run folder {self.folder.path}, recipe {cfg.cfg or 'none'}.")
        log.info(
            f"{world_size()} rank(s) on {name} in {precision.name}. A batch of {cfg.batch_size} is "
            f"{cfg.accumulate} micro-batch(es) of {cfg.batch_size // cfg.accumulate}, "
            f"{cfg.batch_size // cfg.accumulate // world_size()} on each rank."
        )
        used = world_size() if device.type == "cuda" else 0
        if is_main() and (held := cluster.gpus_of_job()) > used:
            log.warning(
                f"SLURM job {cluster.job_name()} holds {held} GPU(s), and this run uses {used}. "
                "Start a process for each, as launch.sh does, or ask for fewer."
            )
        cores = cores_per_rank()
        workers = default_workers(device) if cfg.workers is None else cfg.workers
        log.info(f"Each rank has {cores} core(s) and {workers} loader worker(s).")
        self._watches_loading = device.type == "cuda"
        if self._watches_loading and not workers:
            log.warning(f"Without loader workers, the GPUs wait for every batch. {_MORE_CORES}")
        if cfg.compile_mode != "default" and not cfg.compile:
            log.warning(f"--compile-mode {cfg.compile_mode} has no effect without --compile.")
        if not cfg.validates:
            log.info("With no --val-data or --val-fraction, nothing is validated: no best.pt.")
        if resumed_from:
            log.info(f"Resuming from {resumed_from}, after step {self.step}.")

    def begin(self, steps_per_epoch: int, total_steps: int) -> None:
        self._steps_per_epoch, self._total_steps = steps_per_epoch, total_steps
        self._owns_summary, self._drawn_at = True, time.monotonic()
        log.info(f"{total_steps:,} steps, {steps_per_epoch:,} in each epoch.")
        if is_main():
            cluster.send_checkpoint_path(self.folder.last)
            record_provenance(self.folder, self._cfg, self.step, self._precision.name)
            project, config = self._cfg.wandb, plain_values(self._cfg)
            wandb = WandbLogger(project, self.folder, config) if project else None
            self._history = History(self.folder, self.step, wandb)
            self._stack.callback(self._history.close)
            self._write_summary("running")

    def training(self, metrics: Mapping[str, float], progress: TrainingProgress) -> None:
        if self._history:
            self._history.add(self.step, self._epoch(), "train", metrics)
            # Speed stays out of metrics.jsonl, which is then the same for every repeat of a run.
            self._history.show(self.step, "speed", progress.speed())
        position = f"step {self.step}/{self._total_steps}  epoch {self._epoch()}"
        log.info(f"{position}  {format_metrics(metrics)}  ({progress.describe()})")
        if self._watches_loading and self._has_logged:  # the first window starts the workers
            self._warn_of_starving(progress.speed()["data_wait"])
        self._has_logged = True
        progress.start_window()

    def _warn_of_starving(self, share: float) -> None:
        shares = gather_objects(share)  # all ranks wait for the slowest
        if (worst := max(shares)) > _STARVING:
            self._watches_loading = False
            log.warning(
                f"The GPUs wait for data: rank {shares.index(worst)} spent {worst:.0%} of its time "
                f"on it. {_MORE_CORES} If they have that, copy the data to each node's own disk."
            )

    def validation(self, metrics: Mapping[str, float]) -> bool:
        """Record a validation, and return whether it is the best so far."""
        improved = self._scores.add(self.step, metrics)
        if self._history:
            loss = mean_over_sets(metrics, "loss")
            row = metrics if loss is None else {"loss": loss, **metrics}
            self._history.add(self.step, self._epoch(), "val", row)
        by_set: dict[str, dict[str, float]] = {}
        for key, value in metrics.items():
            set_name, _, metric = key.rpartition("/")
            by_set.setdefault(set_name or "validation", {})[metric] = value
        for set_name, values in by_set.items():
            log.info(f"  {set_name}{' (best)' if improved else ''}: {format_metrics(values)}")
        return improved

    def untrained(self, metrics: Mapping[str, float]) -> None:
        self._scores.untrained = {k: v for k, v in metrics.items() if math.isfinite(v)}
        self._scores.best = {"step": 0} | self._scores.untrained
        log.info(f"Before the first step: {format_metrics(metrics)}")

    def checkpoint(self) -> None:
        if self._history:
            self._write_summary("running")
            if time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_DRAWINGS:
                self._history.draw()
                self._drawn_at = time.monotonic()

    def end(self, status: Status) -> None:
        if not self._history:
            return
        self._write_summary(status)
        message = (
            f"{status.capitalize()} at step {self.step} of {self._total_steps}. "
            f"The checkpoint is {self.folder.last}."
        )
        if status == "interrupted":
            message += " The same command continues the run."
            cluster.send_exit_message(message)
        cluster.send_status(status)
        log.info(message)
        if status == "finished":
            self._scores.warn_if_worse_than_untrained()
        self._history.draw()

    def _epoch(self) -> int:
        return math.ceil(self.step / self._steps_per_epoch)

    def _write_summary(self, status: Status, **error: str) -> None:
        unreadable = sum(map(len, self.unreadable))
        facts = {"step": self.step, **self._scores.state_dict(), "unreadable": unreadable}
        self.folder.write_summary(status, **error, **facts)
