"""A run's checkpoints: what they hold, and which files are kept."""

import copy
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from ..checkpoint import (
    load_checkpoint,
    not_finite,
    require_finite_weights,
    require_storable,
    restored_state,
    save_checkpoint,
    storable_constant,
    storable_state,
    tensors_in,
    validated_weights,
)
from ..distributed import barrier, is_main, object_from_main
from ..errors import Diverged, UserError, name_some, require
from ..files import copy_file, is_there
from ..formats.names import composed
from ..logs import log
from ..migrations import guess_first_settings, with_later_facts
from ..options import CommonConfig, plain_values
from ..shards import Stateful, load_whole_state, whole_state
from .fingerprint import KEY, fingerprint, other_code
from .resume import Start, digest_starting_files, find_start, refuse_change, set_aside_damaged
from .run_folder import RunFolder


class _Capture(NamedTuple):
    step: int
    contents: dict[str, Any] | None
    """Only rank 0 has them."""
    copies: list[Path]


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
            "anyway": False,
            "auto_precision": {},
        }
        self.facts = with_later_facts(self.facts)
        self.facts["anyway"] |= cfg.anyway
        self.facts["origin"] = start.origin
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._held: _Capture | None = None
        self._start: dict[str, Any] | None = None
        self._example: Any = None
        self._meant_infinite: dict[str, list[str]] = {}
        self._written_step = self.saved_step
        self.facts.pop("unvalidated", None)

    def check_data(self, fingerprint: str, loader: int = 0) -> list[int]:
        """Refuse other data than that loader had. Returns the samples that it could not read."""
        facts = self._facts_of(loader)
        if facts["data"] not in (None, fingerprint):
            source = f"Loader {loader + 1}" if loader else self._cfg.data
            refuse_change(
                f"{source} does not hold the data that {self.resumed_from} was trained "
                f"on: it was {facts['data']}, and is now {fingerprint}.",
                self._cfg.force,
            )
            facts["unreadable"] = []
        facts["data"] = fingerprint
        return facts["unreadable"]

    def check_classes(self, key: str, names: Sequence[str]) -> None:
        """Refuse other names than the checkpoint has under `key`: a list, or one to a line."""
        if not (stored := self._stored.get(key)):
            return
        before = stored.split("\n") if isinstance(stored, str) else stored
        # A packed set has only numbers, and a line break in a name has split it.
        if len(before) != len(names) or _are_numbers(before) != _are_numbers(names):
            return
        for number, (old, new) in enumerate(zip(before, names, strict=True)):
            if composed(old) != composed(new):
                refuse_change(
                    f"The classes of {self._cfg.data} were renamed or reordered: in "
                    f"{self.resumed_from}, number {number} is {old}, and not {new}.",
                    self._cfg.force,
                )
                return

    def note_unreadable(self, of_loaders: Sequence[set[int]]) -> None:
        for loader, samples in enumerate(of_loaders):
            self._facts_of(loader)["unreadable"] = sorted(samples)

    def _facts_of(self, loader: int) -> dict[str, Any]:
        if not loader:
            return self.facts
        others = self.facts.setdefault("other_loaders", {})
        return others.setdefault(loader, {"data": None, "unreadable": []})

    def stored(self, name: str) -> Any:
        return self._stored.get(name)

    def attach(self, constants: Mapping[str, Any]) -> None:
        for name, value in constants.items():
            _require_free(name, self.parts, "run.attach")
            self.constants[name] = storable_constant(value)
            require_storable(f"run.attach({name}=...)", self.constants[name])

    def restore(self, parts: Mapping[str, Stateful]) -> None:
        """Save these parts from now on, and load them if the run is resumed."""
        for name, part in parts.items():
            _require_free(name, self.constants, "run.restore")
            require(
                hasattr(part, "state_dict") and hasattr(part, "load_state_dict"),
                f"run.restore({name}=...) needs state_dict and load_state_dict, which a "
                f"{type(part).__name__} lacks. A value that never changes goes to run.attach.",
            )
            require_storable(f"The state of {name}", storable_state(part.state_dict()))
            self._meant_infinite[name] = not_finite(_weights(part.state_dict()))
        self.parts.update(parts)
        for name, part in parts.items() if self.resumed_from else ():
            try:
                load_whole_state(part, restored_state(self._stored[name]))
            except (KeyError, RuntimeError, ValueError) as error:
                raise UserError(
                    f"The {name} in {self.resumed_from} does not fit this run "
                    f"({' '.join(str(error).split())[:300]}). "
                    "To start a new run from its weights, use --init and another --out."
                ) from None
            assert self.resumed_from
            weights = _weights(part.state_dict())
            require_finite_weights(weights, self.resumed_from, self._meant_infinite[name])

    def fingerprint_network(self, example: Any) -> None:
        require("model" in self.parts, "Call run.restore before run.fingerprint_network.")
        self._example = example
        path, model = self.resumed_from, self.parts["model"]
        if path and (complaint := other_code(model, self._stored, path)):
            log.warning(complaint)

    def note_validated(self, network: nn.Module) -> bool:
        """Record which part holds this network's weights. False if none does."""
        wanted = set(network.parameters())
        for name, part in self.parts.items():
            held = [part, *getattr(part, "__dict__", {}).values()]  # an average may be any class
            if any(wanted.intersection(m.parameters()) for m in held if isinstance(m, nn.Module)):
                self.facts["validated"] = name
                return True
        return not wanted

    def continue_settings(self) -> None:
        """Give optimizers back the settings that training had changed, such as a scheduler's rate.

        The others stay as the script has just made them, so that an edit or an option takes effect.
        """
        firsts = self.facts.setdefault("first_settings", {})
        for name, part in self.parts.items():
            if not isinstance(part, Optimizer):
                continue
            made = [_describe(group) for group in part.param_groups]
            stored = restored_state(self._stored.get(name, {}).get("param_groups", []))
            before = firsts.get(name) or guess_first_settings(map(_describe, stored))
            for group, last, first in zip(part.param_groups, stored, before, strict=False):
                changed = [key for key, text in _describe(last).items() if text != first.get(key)]
                group.update({key: copy.deepcopy(last[key]) for key in changed})
            firsts[name] = made

    def adopt(self, copies: list[Path]) -> None:
        """Make the checkpoint that was resumed the folder's last, and finish copying it."""
        self._stored = {}
        if self.resumed_from and is_main():
            last = self._folder.last
            if not (is_there(last) and last.samefile(self.resumed_from)):
                set_aside_damaged(self._folder)
                copy_file(self.resumed_from, last)
            for other in copies:
                copy_file(last, other)

    def save(self, step: int, copies: list[Path]) -> None:
        """Start to write `last.pt`, and then to copy it to `copies`. Every rank must call it.

        Training waits only while the state is copied into memory, and for the write before.
        """
        self.wait()
        self._submit(self._capture(step, copies))

    def hold(self, step: int, copies: list[Path]) -> None:
        """Keep in memory what `save` would write, in case the next step's validation fails."""
        self._held = self._capture(step, copies) if step != self.saved_step else None

    def hold_start(self) -> None:
        """Keep the first weights in memory. The first save makes them best.pt, if they still are.

        Written at once, they would make a run of a folder whose first step may yet fail.
        """
        self._start = self._with_fingerprint(self._capture(0, []).contents)

    def drop_held(self) -> None:
        self._held = None

    def save_held(self) -> None:
        """Start to write it. That needs no other rank."""
        self.wait()
        if held := self._held:
            self._held = None
            self._submit(held)

    def save_unvalidated(self, step: int) -> None:
        """A resume takes the checkpoint before this one, so that the validation is not missed."""
        self.facts["unvalidated"] = True
        self.save(step, [])
        del self.facts["unvalidated"]
        self.wait()

    def _capture(self, step: int, copies: list[Path]) -> _Capture:
        scratch = self._folder.checkpoints
        states = {n: storable_state(whole_state(part, scratch)) for n, part in self.parts.items()}
        for name, state in states.items():
            if not isinstance(self.parts[name], nn.Module | Optimizer):  # it may have gained some
                require_storable(f"The state of {name}", state)
        if not is_main():
            return _Capture(step, None, copies)
        header = {"task": self._cfg.TASK, "config": plain_values(self._cfg), "step": step}
        contents = {**header, **states, **self.constants, "run": self.facts}
        live = [part.state_dict() for part in self.parts.values()]
        return _Capture(step, _snapshot(contents, live), copies)

    def _submit(self, capture: _Capture) -> None:
        if contents := self._with_fingerprint(capture.contents):
            self._writing = self._writer.submit(self._write, contents, capture.copies)
        self.saved_step = capture.step

    def _with_fingerprint(self, contents: dict[str, Any] | None) -> dict[str, Any] | None:
        if contents and self._example is not None:
            weights, folder = validated_weights(contents), self._cfg.task_name()
            contents[KEY] = fingerprint(self.parts["model"], weights, self._example, folder)
        return contents

    def diverged(self, what: str, fix: str = "Try a lower --lr, or --precision fp32") -> Diverged:
        step, kept = self._written_step if is_main() else self.saved_step, ""
        if step is not None:
            kept = f" {self._folder.last} still holds step {step}."
            fix += ", with --force to continue from there"
        return Diverged(f"{what}, so the run stops without saving.{kept} {fix}.")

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
        spoilt = [
            f"{part}.{name}"
            for part, meant in self._meant_infinite.items()
            for name in not_finite(_weights(contents.get(part)))
            if name not in meant
        ]
        if spoilt:
            step = contents["step"]
            raise self.diverged(f"{name_some(spoilt, 3)} became NaN or infinite by step {step}")
        save_checkpoint(self._folder.last, contents, previous=self._folder.previous)
        self._written_step = contents["step"]
        start, self._start = self._start, None
        if start and self._folder.best not in copies:
            save_checkpoint(self._folder.best, start)
        for other in copies:
            copy_file(self._folder.last, other)


def _are_numbers(names: Sequence[str]) -> bool:
    return all(name.isdecimal() for name in names)


def _weights(state: Any) -> Mapping[str, Any]:
    return state if isinstance(state, Mapping) else {}


def _require_free(name: str, taken: Mapping[str, Any], call: str) -> None:
    require(
        name not in (*taken, "format_version", "task", "config", "step", "run"),
        f"{call}({name}=...): a checkpoint has a {name} already. Choose another name.",
    )


def _describe(group: Mapping[str, Any]) -> dict[str, str]:
    """An optimizer's settings, in a form that can be compared whatever they hold."""
    settings = {key: value for key, value in group.items() if key != "params"}
    return {key: repr(value) for key, value in storable_state(settings).items()}


def _snapshot(contents: dict[str, Any], live: Any) -> dict[str, Any]:
    """A copy on the CPU. What is a copy already, as joined shards are, is not copied again."""
    changing = {tensor.data_ptr() for tensor in tensors_in(live)}
    tensors = {
        id(tensor): tensor.detach().to("cpu", copy=tensor.data_ptr() in changing)
        for tensor in tensors_in(contents)
    }
    return copy.deepcopy(contents, memo=tensors)
