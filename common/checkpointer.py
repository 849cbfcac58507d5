"""A run's checkpoints: what they hold, and which files are kept."""

import copy
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch import Tensor

from .checkpoint import load_checkpoint, save_checkpoint
from .distributed import barrier, is_main, object_from_main
from .errors import UserError
from .files import copy_file
from .options import CommonConfig
from .recipes import plain_values
from .resume import Start, digest_starting_files, find_start, refuse_change
from .run_folder import RunFolder
from .shards import Stateful, load_whole_state, whole_state


class Checkpointer:
    """Opens the checkpoint that a run continues from, and saves the run's later ones."""

    def __init__(self, cfg: CommonConfig, folder: RunFolder) -> None:
        self._cfg, self._folder = cfg, folder
        start = object_from_main(find_start(cfg, folder) if is_main() else Start(None))
        self.resumed_from = start.path
        self._stored = load_checkpoint(start.path, cfg.TASK) if start.path else {}
        barrier()  # every rank has the file open before rank 0 may replace it
        self.saved_step: int | None = self._stored.get("step")
        self.parts: dict[str, Stateful] = {}
        self.constants: dict[str, Any] = {}
        self.facts: dict[str, Any] = self._stored.get("run") or {
            "starting_files": digest_starting_files(cfg) if is_main() else {},
            "data": None,
            "unreadable": [],
        }
        self.facts["origin"] = start.origin
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None

    def check_data(self, fingerprint: str) -> None:
        if self.facts["data"] not in (None, fingerprint):
            refuse_change(
                f"{self._cfg.data} does not hold the data that {self.resumed_from} was trained "
                f"on: it was {self.facts['data']}, and is now {fingerprint}.",
                self._cfg.force,
            )
            self.facts["unreadable"] = []
        self.facts["data"] = fingerprint

    def restore(self, parts: Mapping[str, Stateful]) -> None:
        """Save these parts from now on, and load them if the run is resumed."""
        self.parts.update(parts)
        for name, part in parts.items() if self.resumed_from else ():
            try:
                load_whole_state(part, self._stored[name])
            except (KeyError, RuntimeError, ValueError) as error:
                raise UserError(
                    f"The {name} in {self.resumed_from} does not fit this run "
                    f"({' '.join(str(error).split())[:300]}). "
                    "To start a new run from its weights, use --init and another --out."
                ) from None

    def adopt(self, copies: list[Path]) -> None:
        """Make the checkpoint that was resumed the folder's last, and finish copying it."""
        self._stored = {}
        if self.resumed_from and is_main():
            last = self._folder.last
            if not (last.exists() and last.samefile(self.resumed_from)):
                copy_file(self.resumed_from, last)
            for other in copies:
                copy_file(last, other)

    def save(self, step: int, copies: list[Path]) -> None:
        """Start to write `last.pt`, and then to copy it to `copies`. Every rank must call it.

        Training waits only while the state is copied into memory, and for the write before.
        """
        self.wait()
        scratch = self._folder.checkpoints
        states = {name: whole_state(part, scratch) for name, part in self.parts.items()}
        if is_main():
            header = {"task": self._cfg.TASK, "config": plain_values(self._cfg), "step": step}
            contents = {**header, **states, **self.constants, "run": self.facts}
            live = [part.state_dict() for part in self.parts.values()]
            self._writing = self._writer.submit(self._write, _snapshot(contents, live), copies)
        self.saved_step = step

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        """Return once the last checkpoint is on the disk, or raise why it is not."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        """Let a write finish, so that a run that fails still keeps it."""
        self._writer.shutdown()

    def _write(self, contents: dict[str, Any], copies: list[Path]) -> None:
        save_checkpoint(self._folder.last, contents, previous=self._folder.previous)
        for other in copies:
            copy_file(self._folder.last, other)


def _snapshot(contents: dict[str, Any], live: Any) -> dict[str, Any]:
    """A copy on the CPU. What is a copy already, as joined shards are, is not copied again."""
    changing = {tensor.data_ptr() for tensor in _tensors(live)}
    tensors = {
        id(tensor): tensor.detach().to("cpu", copy=tensor.data_ptr() in changing)
        for tensor in _tensors(contents)
    }
    return copy.deepcopy(contents, memo=tensors)


def _tensors(nested: Any) -> Iterator[Tensor]:
    if isinstance(nested, Tensor):
        yield nested
    elif isinstance(nested, Mapping | list | tuple):
        for item in nested.values() if isinstance(nested, Mapping) else nested:
            yield from _tensors(item)
