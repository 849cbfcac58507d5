"""Scalars for Weights & Biases, which is an optional extra."""

import importlib.util
import uuid
from collections.abc import Mapping
from typing import Any

from .errors import UserError, require
from .files import write_text
from .logs import log
from .run_folder import RunFolder


def require_wandb() -> None:
    require(importlib.util.find_spec("wandb"), "--wandb needs its package: pip install wandb")


class WandbBoard:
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
